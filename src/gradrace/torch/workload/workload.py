"""How a user's model, loss and loaders fit together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import KeyPath, tree_map_only
from torch.utils.data import Dataset, IterableDataset

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.torch.workload import devices
from gradrace.torch.workload.batches import Batch, usual_split, ways_to_call, whole_batch
from gradrace.torch.workload.copies import copied, picklable, remembered, writes_to
from gradrace.torch.workload.entropies import (
    BINARY,
    Entropies,
    OnlyProbabilities,
    OnlyValidTargets,
    shielded,
)
from gradrace.torch.workload.graph import parameters_behind
from gradrace.torch.workload.labels import Labels, find_labels, guess_labels, readings
from gradrace.torch.workload.losses import Losses
from gradrace.torch.workload.outputs import (
    binary_threshold,
    class_axis,
    labelled,
    logits_of,
    own_loss,
)
from gradrace.torch.workload.own_step import HeldOut, HeldOutLoader, OwnStep
from gradrace.torch.workload.randomness import RandomState, generators_in_use, generators_of, seeded
from gradrace.torch.workload.slopes import LossSlopes
from gradrace.torch.workload.tensors import (
    frozen_names,
    has_labels,
    shapes_text,
    tensors_in,
    trainable,
)

# A change to a model's output.
Change = Callable[[Any], Any]


class Weights(NamedTuple):
    """All that training changed in the model of one seed."""

    seed: int
    tensors: Mapping[str, Any]


class Scores(NamedTuple):
    """A model's mean loss and accuracy over some batches."""

    loss: float
    accuracy: float | None
    # (2, batches): what each adds to those two.
    parts: Array


class FirstBatchError(InputError):
    """The user's model or loss failed on the first batch, however that was handed over."""

    def __init__(self, cause: Exception, batch: Any) -> None:
        super().__init__(
            "the model or its loss failed on the first batch, {shapes}, with {kind}: {cause}\n"
            "If it got the wrong part of the batch: "
            "Give split=, a function from a batch to (inputs, target).",
            shapes=shapes_text(batch),
            kind=type(cause).__name__,
            cause=cause,
        )
        self.cause, self.batch = cause, batch


def _check_arguments(loss_fn: Any, training: Any, validation: Any) -> None:
    """Raises an error for a loss or a loader of the wrong sort."""
    if not (loss_fn is None or callable(loss_fn)):
        raise InputError("loss_fn must be a function, or None for the model's own loss.")
    if isinstance(loss_fn, type):
        raise InputError(
            "loss_fn is a class. Call it first, as in {name}().", name=loss_fn.__name__
        )
    for name, loader in (("train_loader", training), ("validation_loader", validation)):
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
            raise InputError(
                "{name} is a Dataset, which gives single rows. Put it in a DataLoader.", name=name
            )


class Workload:
    """A user's model, loss and loaders, with all that a first batch shows of how they fit.

    It makes copies of the model and runs them. The user's own model is never changed.
    """

    # An unpickled workload has no loss.
    losses = Losses(None)

    def __init__(
        self,
        make_model: Any,
        loss_fn: Callable[[Any, Any], Tensor] | None,
        training: Any,
        validation: Any,
        split: Callable[[Any], tuple[Any, Any]] | None,
        device: Any,
        precisions: Mapping[str, torch.dtype | None],
        seed: int = 0,
    ) -> None:
        _check_arguments(loss_fn, training, validation)
        self._make_model, self._device, self.losses = make_model, device, Losses(loss_fn)
        self.own_step = loss_fn if isinstance(loss_fn, OwnStep) else None
        self.loss_fn = None if self.own_step else self.losses.spare
        self.training, self.validation, self.seed = training, validation, seed
        if self.own_step and validation is not None:
            self.validation = HeldOutLoader(validation)
        self._loaders_at_start = RandomState.now(generators_of(training, validation)).generators
        self.generators = [generator for generator, _ in self._loaders_at_start]
        # By seed, the model that runs copy, and the random state once it was made.
        self._starts: dict[int, tuple[nn.Module, RandomState]] = {}
        # Whether each run needs a new call of make_model, because a copy would share layers.
        self._remakes = False
        # Whether the loss takes only the logits of an output that has several parts.
        self._takes_logits = False
        # Whether the model changes its batch in place. That is assumed until a pass has shown it.
        self._writes_to_batches = True
        running = len(generators_in_use())
        model, random = self._made(seed)
        # The names of the frozen parameters, which all copies share.
        self.shared = frozen_names(model)
        trial = self._protected(model)
        if len(generators_in_use()) > running:
            # That started an accelerator, which had therefore not been seeded.
            model, random = self._made(seed)
        self.name = getattr(model, "original_name", type(model).__name__)
        self.device = trainable(trial)[0].device
        self.precision = precisions.get(self.device.type)
        if (sample := next(iter(training), None)) is None:
            raise InputError("train_loader has no batches.")
        self._split = split or (usual_split if self.loss_fn else whole_batch)
        self._needs_grad = self._needs_probabilities = False
        self._staying: frozenset[KeyPath] = frozenset()
        # Parameters that the loss depends on, and that this copy of the model does not list.
        strays = parameters_behind(self._find_way_to_call(trial, sample), trial)
        self._has_strays = bool(strays)
        if not set(map(id, strays)).isdisjoint(map(id, model.parameters())):
            self._require_fresh_layers(model)
            self._remakes = True
        self._starts[seed] = self._materialised(model, seed), random

    def _require_fresh_layers(self, model: nn.Module) -> None:
        """Raises an error unless a second call of make_model gives other weights to train."""
        again = self._made(self.seed)[0]
        if not set(map(id, trainable(again))).isdisjoint(map(id, model.parameters())):
            raise InputError(
                "a copy of the model still uses layers of the original, through a function "
                "that holds them. Give a make_model that builds those layers afresh."
            )

    def read(self, given: Any) -> Batch:
        """Returns a loader's batch as the model and the loss take it, on their device."""
        if isinstance(given, HeldOut):
            return given.marked(self.read)
        return devices.batch_to_device(self._arranged(given), self.device, self._staying)

    def _arranged(self, given: Any) -> Batch:
        if devices.moves_itself(given):
            given = devices.to_device(given, self.device)
        inputs, target = self._split(given)
        args, kwargs = self._way(inputs)
        return Batch(args, kwargs, target)

    def model(self, seed: int) -> nn.Module:
        """Returns a new copy of the model, with the first weights of this seed."""
        start = self._start(seed)[0]
        if not self._remakes:
            return remembered(copied(start, self.shared)).train()
        model, firsts = (
            self._materialised(self._made(seed)[0], seed),
            dict(start.named_parameters()),
        )
        for name, param in model.named_parameters():
            param.data = firsts[name].data if name in self.shared else firsts[name].data.clone()
        return remembered(model).train()

    def random_state(self, seed: int) -> RandomState:
        """Returns the random state of a plain program that has set the seed and made the model."""
        return self._start(seed)[1]

    def rewind_loaders(self) -> None:
        """Puts the loaders' own generators back to where their user left them."""
        for generator, state in self._loaders_at_start:
            generator.set_state(state)

    def share_weights_with(self, other: Workload) -> None:
        """Frees those of its first weights that the other has too, such as a pretrained base."""
        theirs = dict(other._start(other.seed)[0].named_parameters())
        for name, param in self._start(self.seed)[0].named_parameters():
            same = theirs.get(name)
            is_plain = type(param) is type(same) is nn.Parameter
            if same is not None and is_plain and _are_alike(param, same) and param.equal(same):
                param.data = same.data

    def weights_of(self, model: nn.Module, seed: int, copy: bool = False) -> Weights:
        """Returns the tensors that training may change. With `copy`, they are copied to the CPU."""
        named = dict(model.named_parameters())
        frozen = {id(named[name]) for name in self.shared}
        state = {k: v for k, v in model.state_dict(keep_vars=True).items() if id(v) not in frozen}

        def kept(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", copy=True) if copy else tensor.detach()

        return Weights(seed, tree_map_only(Tensor, kept, state | self.losses.state(model)))

    def model_with(self, weights: Weights) -> nn.Module:
        """Returns a new copy of the model with these weights, in eval mode."""
        model = self.model(weights.seed)
        self.load(model, weights.tensors)
        return model.eval()

    def load(self, model: nn.Module, tensors: Mapping[str, Any]) -> None:
        """Gives a model and its loss the tensors that `weights_of` returned."""
        model.load_state_dict(tensors, strict=False)
        self.losses.restore(model, tensors)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)

    def private(self, batch: Batch) -> Batch:
        """Returns a batch that the model may change in place, unseen by the next run."""
        return batch.cloned() if self._writes_to_batches else batch

    def run(
        self,
        model: Callable[..., Any],
        batch: Batch,
        owner: nn.Module | None = None,
        then: Change | None = None,
    ) -> tuple[Tensor, Any]:
        """Returns the loss and the output of a forward pass.

        If `model` is a function that stands for a module, that `owner` lends its loss. The
        output goes through `then` on its way to the loss.
        """
        batch = self.private(batch)
        with self.autocast(), torch.enable_grad() if self._needs_grad else nullcontext():
            with nullcontext() if self.loss_fn else self._guard():
                output = self._forward(model, batch)
                output = then(output) if then else output
            loss = self._loss(model if owner is None else owner, output, batch)
        return loss if torch.is_grad_enabled() else loss.detach(), output

    def backward(self, loss: Tensor, model: nn.Module) -> None:
        """Takes the gradient for the model alone, and not for any parameters that the loss has."""
        torch.autograd.backward(loss, inputs=trainable(model) if self._has_strays else None)

    def take_gradient(self, model: nn.Module, batch: Batch) -> Tensor:
        """Runs the batch forward and, if its loss has a gradient, backward. Returns the loss."""
        loss = self.run(model, batch)[0]
        if loss.requires_grad:
            self.backward(loss, model)
        return loss.detach()

    def _forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        if self.own_step and (step := self.losses.of(model)):
            return step(model, batch)
        return model(*batch.args, **batch.kwargs)

    def _loss(self, model: Any, output: Any, batch: Batch) -> Tensor:
        if self.own_step or (loss_fn := self.losses.of(model)) is None:
            loss = own_loss(output)
        else:
            output = logits_of(output) if self._takes_logits else output
            if self._needs_probabilities:
                with self._guard():
                    loss = shielded(lambda mended: loss_fn(mended, batch.target), output)
            else:
                loss = loss_fn(output, batch.target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("loss_fn(output, target) must give one number, as a tensor.")
        return loss.reshape(())

    def _guard(self) -> AbstractContextManager[Any]:
        return OnlyProbabilities() if self._needs_probabilities else nullcontext()

    @torch.no_grad()
    def scores(
        self, model: Callable[..., Any], batches: Iterable[Batch], then: Change | None = None
    ) -> Scores:
        """Returns the mean loss and accuracy over the batches, each by its weight."""
        sums = []
        for batch in batches:
            if weight := self.weight(batch):
                loss, output = self.run(model, batch, then=then)
                right, labels = self.right_guesses(output, batch) or (0, 0)
                sums.append((float(loss) * weight, right, weight, labels))
        amounts, counts = np.reshape(sums, (-1, 2, 2)).transpose(1, 2, 0)
        with np.errstate(all="ignore"):
            mean, accuracy = (amounts.sum(1) / counts.sum(1)).tolist()
            parts = amounts / counts.sum(1, keepdims=True)
        return Scores(mean, accuracy if counts[1].any() else None, parts)

    def weight(self, batch: Batch) -> int:
        """Returns what a batch's loss is the mean over: its counted labels, or else its rows."""
        if not has_labels(batch.target):
            return batch.rows
        if self.labels:
            return int((self.labels.of_batch(batch) >= 0).sum())
        return int(labelled(batch.target, self.loss_fn).sum())

    def right_guesses(self, output: Any, batch: Batch) -> tuple[int, int] | None:
        """Returns how many labels are right and how many there are, or None without classes."""
        if (logits := logits_of(output)) is None or not isinstance(target := batch.target, Tensor):
            return None
        if (threshold := binary_threshold(self.loss_fn)) is not None:
            return int(((logits > threshold) == (target > 0.5)).sum()), target.numel()
        if not self.labels or not self.labels.fits(logits, target):
            return None
        wanted = self.labels.of_batch(batch)
        return int((self.labels.predicted(logits) == wanted).sum()), int((wanted >= 0).sum())

    @cached_property
    def labels(self) -> Labels | None:
        """How the loss reads the output as scores for classes, if it does."""
        if not has_labels(self.sample.target):
            return None
        with seeded(self.seed), torch.no_grad():
            model = self.model(self.seed).eval()
            loss, output = self.run(model, self.sample)
        if (logits := logits_of(output)) is None:
            return None
        if not readings(logits, self.sample.target):
            return None
        takes_scores = bool(self.loss_fn) and (output is logits or self._takes_logits)
        slopes = LossSlopes(self.run, model, self.seed, takes_scores, self.sample, logits)
        try:
            return find_labels(logits, self.sample, slopes.at_even_scores, slopes.at_own_scores)
        except Exception:
            # Scores that come with other outputs are known by their name.
            if output is logits or class_axis(logits, self.sample.target) is None:
                return None
            return guess_labels(logits, self.sample, loss, self.loss_fn)

    def _start(self, seed: int) -> tuple[nn.Module, RandomState]:
        if seed not in self._starts:
            model, random = self._made(seed)
            self._starts[seed] = self._materialised(model, seed), random
        return self._starts[seed]

    def _made(self, seed: int) -> tuple[nn.Module, RandomState]:
        """Returns the model that the user's function makes with this seed, and the random state."""
        with seeded(seed, self.generators):
            # A loader's own generator keeps the seed that its user gave it.
            if seed == 0:
                self.rewind_loaders()
            given = self._make_model
            model = given if isinstance(given, nn.Module) or not callable(given) else given()
            random = RandomState.now([*generators_in_use(), *self.generators])
        if not isinstance(model, nn.Module):
            raise InputError(
                "make_model must give an nn.Module, not {kind}.", kind=type(model).__name__
            )
        if not trainable(model):
            raise InputError("the model has no parameters to train.")
        return model, random

    def _protected(self, model: nn.Module) -> nn.Module:
        """Returns a copy on the device, since make_model may not make every layer afresh."""
        return (model if self._remakes else copied(model, self.shared)).to(self._device)

    def _materialised(self, model: nn.Module, seed: int) -> nn.Module:
        """Returns a copy whose lazy layers have got their weights from the first batch."""
        model = self._protected(model)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with seeded(seed), torch.no_grad():
                self.run(model.eval(), self.sample)
        return model

    def _find_way_to_call(self, trial: nn.Module, sample: Any) -> Tensor:
        """Finds out how to call the model and the loss, and returns the first batch's loss."""
        frozen = [param for param in trial.parameters() if not param.requires_grad]
        errors: list[Exception] = []
        for _ in self._arrangements(trial, sample):
            try:
                self.sample = self.read(sample)
                with OnlyValidTargets():
                    self._stop_sharing_if_written(frozen, trial)
                    with Entropies() as entropies:
                        loss = self._first_pass(trial)
            except InputError:
                raise
            except Exception as error:
                errors.append(error)
            else:
                self._needs_probabilities = any(name == BINARY for name, _ in entropies.calls)
                return loss
        raise FirstBatchError(errors[0], sample) from errors[0]

    def _stop_sharing_if_written(self, frozen: list[nn.Parameter], trial: nn.Module) -> None:
        """Gives each copy its own frozen parameters, if a pass changes them in place."""
        if self.shared and writes_to(frozen, lambda: self._first_pass(trial)):
            self.shared = set()
            for param in frozen:
                param.data = param.data.clone()

    def _arrangements(self, model: nn.Module, sample: Any) -> Iterator[None]:
        """Sets up each way to read a batch in turn."""
        has_moved = devices.moves_itself(sample)
        own_way = [self.own_step.steps.arguments] if self.own_step else []
        for way in own_way or ways_to_call(model, self._split(sample)[0]):
            self._way = way
            for staying in devices.ways_to_place(
                self._arranged(sample), model, self.device, has_moved
            ):
                self._staying = staying
                yield

    def _first_pass(self, model: nn.Module) -> Tensor:
        """Runs the first batch in both modes, notes what the model does, and returns the loss."""
        for training in (False, True):
            batch = self.sample.cloned()
            with self.autocast():
                output = self._forward(model.train(training), batch)
                try:
                    loss = self._loss(model, output, batch)
                except (TypeError, AttributeError):
                    if isinstance(output, Tensor) or logits_of(output) is None:
                        raise
                    self._takes_logits = True
                    loss = self._loss(model, output, batch)
        leaves = tensors_in(tuple(batch))
        self._writes_to_batches = any(leaf._version or leaf.requires_grad for leaf in leaves)
        # A model may differentiate by its inputs, as one that predicts forces from an energy does.
        self._needs_grad = any(leaf.requires_grad for leaf in leaves)
        return loss

    def __getstate__(self) -> dict[str, Any]:
        """A pickled race keeps its models, and no data."""
        starts = {seed: (picklable(model), None) for seed, (model, _) in self._starts.items()}
        kept = "name", "device", "precision", "shared", "seed", "_device", "_remakes"
        state = {key: getattr(self, key) for key in kept} | {"_starts": starts}
        remade = {"_make_model": self._make_model, "generators": [], "_loaders_at_start": []}
        return state | (remade if self._remakes else {})


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Returns whether two dense tensors have the same type, device and order in memory."""
    are_dense = a.layout is b.layout is torch.strided
    return are_dense and (a.dtype, a.device, a.stride()) == (b.dtype, b.device, b.stride())
