"""A user's model, loss and loaders, as the problem of a race."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.fingerprints import digest, fingerprint
from gradrace.facts import torch_races as facts
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.problems import problem
from gradrace.problems.problem import Length, Network
from gradrace.racing.model_settings import ModelChoice
from gradrace.racing.ranking import Budget
from gradrace.rules.rule import Optimizer
from gradrace.torch.optim.groups import parameter_groups
from gradrace.torch.optim.scaling import width_of
from gradrace.torch.race.entrants import code_for
from gradrace.torch.race.models import Models
from gradrace.torch.race.recipe import recipe_for
from gradrace.torch.race.saving import checksum
from gradrace.torch.race.scoring import Scorer
from gradrace.torch.workload.constant import best_constant
from gradrace.torch.workload.matrices import (
    adapted_shapes,
    has_learnt,
    multiplications,
    shapes_of,
    trained_matrices,
)
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.reading import COUNTING_SECONDS, MOST_COUNTED, counted, with_batch_size
from gradrace.torch.workload.tensors import has_labels, tensors_in, trainable
from gradrace.torch.workload.training import USUAL_EPOCHS
from gradrace.torch.workload.workload import Weights, Workload

# A run has diverged once its loss has risen by so many times the start's.
_BLOW_UP = 100.0
# Where steps are given, a loader without a length is counted only up to so many batches.
_FEW_COUNTED = 200
# A model is pretrained if it starts below this share of the best constant's loss on classes.
_PRETRAINED_SHARE = 0.6


class TorchProblem(Network):
    """A workload with what a race must know of it: its sizes, its start, and how it is scored."""

    fixed_batches: Mapping[type, int] = {}
    working_share = 0.1
    # Why runs cannot train side by side, if they cannot.
    turns: Fact | None = None
    took_turns_at_times = False
    # What runs start from, in place of their seed's first weights.
    weights: Weights | None = None

    def __init__(self, workload: Workload, options: Options, models: Models | None = None) -> None:
        """Where the model has settings, `workload` is the first of the `models`."""
        self.models = models
        self.workload, self.accumulate, self.groups = workload, options.accumulate, options.groups
        self._steps, self._batch_rows = options.steps, workload.sample.rows
        self.notes: list[Fact] = []
        self.trifling_effort = 1e9 if workload.device.type == "cpu" else 1e12
        model = workload.model(workload.seed).eval()
        # Groups that fit no parameter are refused here, before any training.
        parameter_groups(model, self.groups or {}, 1)
        self._measure_model(model)
        self._count_training_rows()
        self._plan_scoring(Budget.of(self, options).steps(self, None))
        self._measure_start(model)
        if options.pretrained is None:
            self.has_learnt = self._seems_pretrained(model)
        else:
            self.has_learnt = bool(options.pretrained)
        if options.pretrained is not False:
            self.adapted_shapes = adapted_shapes(model)

    def _measure_model(self, model: nn.Module) -> None:
        """Notes the model's size, the cost of a row, and what sort of targets it has."""
        workload, sample = self.workload, self.workload.sample
        trained = trainable(model)
        if workload.precision is torch.float16 and any(p.dtype is torch.float16 for p in trained):
            raise InputError(
                "a precision of float16 needs the weights that train in float32, since a "
                "GradScaler cannot unscale float16 gradients. Leave out the model's .half()."
            )
        self.size = sum(param.numel() for param in trained)
        self.parameters = sum(param.numel() for param in model.parameters())
        hidden = trained_matrices(model)
        self._hidden = shapes_of(hidden)
        self._width = width_of(model)
        self.tensors = [
            problem.Tensor(tuple(param.shape), any(param is matrix for matrix in hidden))
            for param in trained
        ]
        self.is_hugging_face = hasattr(model, "save_pretrained")
        output = workload.run(model, sample)[1]
        products = multiplications(partial(workload.run, model, sample))
        self._row_effort = max(products / sample.rows, min(self.size, 1e6))
        self.has_classes = workload.right_guesses(output, sample) is not None
        rows_in = len(sample.inputs[0]) if sample.inputs else sample.rows
        self.has_tokens = has_labels(sample.target) and sample.target.numel() > rows_in

    def _count_training_rows(self) -> None:
        loader, sample = self.workload.training, self.workload.sample
        batches, self.rows = self._counted(loader, sample.rows)
        # By batch size, where None is the loader's own: the loader, and its batches in an epoch.
        self._loaders: dict[int | None, tuple[Any, int]] = {None: (loader, batches)}
        targets = tensors_in(sample.target)
        per_row = sum(map(Tensor.numel, targets or sample.inputs)) // sample.rows
        self.targets = self.rows * max(per_row, 1)

    def _plan_scoring(self, steps: int) -> None:
        """Counts the held-out rows, and makes the scorer for runs of so many steps."""
        held = self._held_out(max(_FEW_COUNTED // 2, steps // 2))
        self.held_out_rows = held[1]
        epochs, trained_rows = steps // self.steps_per_epoch(None), steps * self.batch_rows(None)
        self.scorer = Scorer(self.workload, held, steps, trained_rows, epochs, self._row_effort)
        checked = self.scorer.probe, self.scorer.held
        self._checked_rows = [sum(batch.rows for batch in batches) for batches in checked]

    def _measure_start(self, model: nn.Module) -> None:
        """Notes the losses of the untrained model and of the best constant."""
        probe = self.scorer.probe
        with seeded(self.workload.seed):
            self.start_loss = self.scorer.means(model, probe)[0]
        self.ceiling = self.start_loss + _BLOW_UP * max(abs(self.start_loss), 1)
        self.constant_loss = self.start_loss
        if math.isfinite(self.start_loss):
            constant = best_constant(self.workload, model, probe)
            if constant:
                self.constant_loss = statistics.fmean(map(constant.loss, probe))

    def _seems_pretrained(self, model: nn.Module) -> bool:
        if self.has_classes and 0 <= self.start_loss < _PRETRAINED_SHARE * self.constant_loss:
            return True
        return has_learnt(trained_matrices(model))

    def model(self, seed: int) -> nn.Module:
        """Returns a new copy of the model, as a run of this seed starts with it."""
        workload = self.workload
        return (workload.model_with(self.weights) if self.weights else workload.model(seed)).train()

    def continued(self, learnt: Weights) -> Self:
        return self._changed(weights=learnt)

    def for_model(self, choice: ModelChoice | None) -> Self:
        """Returns the problem as runs with these settings see it. The scored rows stay the same."""
        if not (self.models and choice) or choice is self.models.space.first:
            return self
        workload = self.models.workload(choice)
        return self._changed(workload=workload, scorer=self.scorer and self.scorer.on(workload))

    def _changed(self, **attributes: Any) -> Self:
        # `copy.copy` would go through `__getstate__`, which drops the data.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **attributes)
        return twin

    def parts(self, learnt: Weights) -> Array:
        """Returns no parts, since the trainer notes those of each run as it ends."""
        return np.zeros((2, 0))

    def hidden_shapes(self) -> list[tuple[int, int]]:
        return self._hidden

    def effort(self, batch_size: int | None) -> float:
        return self._row_effort * self.batch_rows(batch_size)

    @property
    def worst_loss(self) -> float:
        """The start's loss is that of one seed, and a model may come trained already."""
        return self.start_loss + max(abs(self.start_loss), 1)

    def loader(self, batch_size: int | None) -> Any:
        return self._loaders[batch_size][0]

    def batch_for(self, optimizer: Optimizer, given: int | None) -> int | None:
        if given is None:
            return None
        size = min(given or self.rows, self.rows)
        if size == self._batch_rows:
            self._loaders[size] = self._loaders[None]
        if size not in self._loaders:
            loader = with_batch_size(self.workload.training, size)
            self._loaders[size] = loader, self._counted(loader, size)[0]
        return size

    def batch_rows(self, batch_size: int | None) -> int:
        return (batch_size or self._batch_rows) * self.accumulate

    def steps_per_epoch(self, batch_size: int | None) -> int:
        return math.ceil(self._loaders[batch_size][1] / self.accumulate)

    def usual_budget(self) -> int:
        return USUAL_EPOCHS

    def params_of(self, learnt: Any) -> Array:
        """Returns no parameters, since they stay in the model."""
        return np.zeros(0)

    def code(self, optimizer: Optimizer, rate: float) -> str:
        return code_for(optimizer, rate, self.groups)[0]

    def recipe(self, optimizer: Optimizer, rate: float, run: Length) -> str:
        rows, precision = run.batch_size or self._batch_rows, self.workload.precision
        return recipe_for(
            optimizer,
            rate,
            self.groups,
            run._replace(batch_size=rows),
            self.accumulate,
            precision,
            self.is_hugging_face,
            self.workload.device.type == "cpu",
            run.model.size.width if run.model else self._width,
        )

    def identity(self) -> dict[str, str]:
        """Returns what a checkpoint must match. Loaders count by their sizes and first batches."""
        model, batches = self.model(self.workload.seed), [*self.scorer.probe, *self.scorer.held]
        tensors = tensors_in(batches)
        weights = digest(repr(model), list(map(checksum, model.state_dict().values())))
        # Code in `forward`, such as functional dropout, shows only in what training does.
        with seeded(0):
            loss = self.workload.take_gradient(model, self.workload.sample)
        grads = (param.grad for param in model.parameters() if param.grad is not None)
        slope = sum(float(grad.to_dense().float().norm()) for grad in grads)
        # Stored checkpoints are compared with these texts, so they must stay as they are.
        rows = f"{self.rows:,} rows and {self.held_out_rows:,} held out"
        texts = {
            "the model": f"{self.workload.name} (checksum {weights})",
            "the loss at the start": f"{self.start_loss:.5g}",
            "the first step's loss and slope": f"{loss.item():.4g} and {slope:.3g}",
            "the precision": str(self.workload.precision or "the model's"),
            "the data": f"{rows}, with checksum {digest(list(map(checksum, tensors)))}",
        }
        if self.models:
            # Their names alone do not tell one lambda from another.
            texts["the checksum of model_settings"] = fingerprint(self.models.space.lists)
        return texts

    def summary(self) -> dict[str, Any]:
        turns = self.turns or (facts.SharedPassFailed() if self.took_turns_at_times else None)
        return {
            "kind": "torch",
            "name": self.workload.name,
            "parameters": self.parameters,
            "trained_parameters": self.size,
            "pretrained": self.is_pretrained,
            "adapters": len(self.adapted_shapes),
            "device": str(self.workload.device),
            "rows": None if self._is_stream else self.rows,
            "validation_rows": self.held_out_rows,
            "classes": self.has_classes,
            "loss_rows": self._checked_rows[0],
            "checked_rows": self._checked_rows[1],
            "turns": str(turns) if turns else None,
        }

    def __getstate__(self) -> dict[str, Any]:
        """A pickled race keeps no data."""
        loaders = {size: (None, batches) for size, (_, batches) in self._loaders.items()}
        return vars(self) | {"_loaders": loaders, "scorer": None}

    def _counted(self, loader: Any, batch_rows: int) -> tuple[int, int]:
        """Returns a loader's batches and rows. For a stream, they are those that a run takes."""
        found = counted(loader, self._rows_in, _FEW_COUNTED if self._steps else MOST_COUNTED)
        self._is_stream = not found
        if found:
            return found
        if not self._steps:
            raise InputError(
                "train_loader has no length, and had not ended after {batches:,} batches or "
                "{seconds} seconds. Give steps= in place of epochs=.",
                batches=MOST_COUNTED,
                seconds=COUNTING_SECONDS,
            )
        batches = self._steps * self.accumulate
        return batches, batches * batch_rows

    def _held_out(self, most: int) -> tuple[int, int]:
        """Returns the held-out batches and rows, taking `most` batches of an endless loader."""
        if (loader := self.workload.validation) is None:
            return 0, 0
        if not (found := counted(loader, self._rows_in, most)):
            found = most, sum(map(self._rows_in, islice(loader, most)))
            self.notes.append(facts.ValidationHasNoLength(batches=most))
        if not found[0]:
            raise InputError("validation_loader has no batches.")
        return found

    def _rows_in(self, batch: Any) -> int:
        return self.workload.read(batch).rows
