"""`gradrace.torch.race.race`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from gradrace.api.heat import Heat
from gradrace.api.progress import progress_line
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.api.terms import budget_for, measure_for, seeds_for
from gradrace.base.errors import InputError
from gradrace.base.memory import memory_budget
from gradrace.racing.cards import Card, Reading
from gradrace.racing.contest import check_run_count
from gradrace.racing.knockout import Knockout, Track
from gradrace.racing.network_ranking import NetworkJudge
from gradrace.torch.race.entrants import first_rates, torch_entrants
from gradrace.torch.race.isolation import copied, generators_of, seeded
from gradrace.torch.race.problem import Course
from gradrace.torch.race.stack import obstacle
from gradrace.torch.race.trainer import Squad

# A short race is also checked within its epochs, so that poor rates drop out early.
_FEWEST_CHECKS, _MOST_CHECKS = 10, 200
# Weights, gradients, two moments, and the best weights so far.
_COPIES = 5


def race(
    make_model: Callable[[], nn.Module],
    loss_fn: Callable[[Any, Any], Tensor],
    train_loader: Any,
    validation_loader: Any = None,
    *,
    epochs: int = 5,
    optimizer: Any = None,
    lr: ArrayLike | None = None,
    rank_by: str | Callable[[nn.Module], float] | None = None,
    seed: int = 0,
    seeds: int = 1,
    halving: bool = True,
    split: Callable[[Any], tuple[Any, Any]] | None = None,
    device: Any = None,
    memory: int | str | None = None,
) -> Race:
    """Races optimizers and learning rates on a PyTorch model. `winner.model` is trained.

    An optimizer is a name, a `gradrace.Rule`, or anything that is called as `make(params, lr=...)`.
    `rank_by` may be a function that gives a model a score, of which the highest wins.
    """
    options = {"epochs": epochs, "optimizer": optimizer, "lr": lr, "rank_by": rank_by}
    options |= {"seed": seed, "seeds": seeds, "halving": halving and None, "split": split}
    seed_range = seeds_for(seed, seeds)
    generators = generators_of(train_loader, validation_loader)
    with seeded(seed_range[0], generators), torch.enable_grad(), progress_line() as progress:
        course = Course(make_model, loss_fn, train_loader, validation_loader, split, device)
        judge = NetworkJudge(course, budget_for(course, None, epochs), measure_for(course, rank_by))
        if judge.measure == "accuracy" and validation_loader is None:
            raise InputError("ranking by accuracy needs a validation_loader.")
        entrants = torch_entrants(course, optimizer, lr)
        rates = {entrant: first_rates(entrant) for entrant in entrants}
        check_run_count(sum(map(len, rates.values())) * len(seed_range))
        track = _TorchTrack(
            course, judge.budget.amount, rank_by if callable(rank_by) else None, memory
        )
        exact = frozenset(() if halving else entrants)
        cards = Knockout(track, judge.measure, seed_range, exact, progress).hold(rates)
    if all(card.error for card in cards):
        raise cards[0].error or InputError("every run failed.")
    request = Request(make_model, options, "torch.race")
    heat = Heat(judge, list(map(judge.finish, cards)))
    return Race(request, heat, [], lambda run, _: run.card and run.card.model.to(course.device))


class _TorchTrack(Track):
    def __init__(
        self, course: Course, epochs: int, score: Callable[[nn.Module], float] | None, memory: Any
    ) -> None:
        self.problem = self._course = course
        self._score, self._steps = score, epochs * course.batches
        per_epoch = -(-_FEWEST_CHECKS // epochs)
        self.checks = min(epochs * per_epoch, _MOST_CHECKS, self._steps)
        # The start's loss is that of one seed, and a model may come trained already.
        self.worst_loss = course.start_loss + max(abs(course.start_loss), 1)
        self._squads: dict[int, Squad] = {}
        model = course.model(0)
        course.turns = obstacle(course, model)
        self._room = _room(course, model, memory)
        if self._room == 1:
            course.turns = "they do not fit in memory together"

    def room(self) -> int:
        return self._room

    def begin(self, cards: Sequence[Card]) -> None:
        self._squads.clear()
        for seed in dict.fromkeys(card.seed for card in cards):
            self._squads[seed] = Squad(self._course, [c for c in cards if c.seed == seed], seed)

    def train(self, cards: Sequence[Card], check: int) -> Mapping[Card, Reading]:
        until, readings = self._steps * check // self.checks, dict[Card, Reading]()
        for squad in self._squads.values():
            readings |= squad.train(until, self._score)
        return readings

    def model(self, card: Card) -> nn.Module:
        (model,) = (own.model for own in self._squads[card.seed].members if own.card is card)
        return copied(model, "cpu")


def _room(course: Course, model: nn.Module, memory: Any) -> int:
    """From a run's weights and, side by side, what its backward pass keeps."""
    kept, batch = [], course.sample.cloned()

    def note(tensor: Tensor) -> Tensor:
        kept.append(tensor.numel() * tensor.element_size())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        course.loss(model(*batch.args, **batch.kwargs), batch)
    on_gpu = course.device.type == "cuda" and memory is None
    budget = torch.cuda.mem_get_info(course.device)[0] * 0.8 if on_gpu else memory_budget(memory)
    weights, passing = _COPIES * sum(own.nbytes for own in model.parameters()), 2 * sum(kept)
    return max(int((budget - passing) / (weights + (0 if course.turns else passing))), 1)
