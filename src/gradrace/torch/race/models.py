"""Makes the user's model for each choice of its settings, and counts the work in its steps."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn

from gradrace.base.errors import InputError
from gradrace.racing.model_settings import ModelChoice, ModelSpace, Places, with_new_containers
from gradrace.racing.model_size import ModelSize
from gradrace.torch.optim.scaling import width_of
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.calls import Calls
from gradrace.torch.workload.matrices import multiplications, shapes_of, trained_matrices
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.tensors import trainable
from gradrace.torch.workload.workload import Workload

# The race gives up once so many choices have failed, and none has worked.
_MOST_FIRST_TRIES = 16


class Models:
    """A workload for each choice of the model's settings that has been tried.

    Attributes:
        first: the workload of the first choice that works.
    """

    def __init__(
        self, make_model: Any, space: ModelSpace, workload_for: Callable[[Any], Workload]
    ) -> None:
        """`workload_for` takes a function that makes the model without arguments."""
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise InputError(
                "model_settings needs a function that makes the model, and takes the settings as "
                "keywords."
            )
        self.space, self._make_model, self._workload_for = space, make_model, workload_for
        places, self.first = self._first_that_works()
        self._workloads = {places: self.first}
        space.begin(places, self._measured)

    def workload(self, choice: ModelChoice) -> Workload:
        return self._workloads[choice.places]

    def keep_only(self, choices: Collection[ModelChoice | None]) -> None:
        """Frees the first weights of all other choices, once the race is over."""
        kept = {choice.places for choice in choices if choice}
        self._workloads = {key: one for key, one in self._workloads.items() if key in kept}

    def _new_workload(self, places: Places) -> Workload:
        """Returns the choice's workload, once its model has given a gradient."""
        workload = self._workload_for(partial(_model, self._make_model, self.space.values(places)))
        with seeded(workload.seed, workload.generators):
            workload.take_gradient(workload.model(workload.seed), workload.sample)
        return workload

    def _first_that_works(self) -> tuple[Places, Workload]:
        for places in islice(self.space.spread(), _MOST_FIRST_TRIES):
            try:
                return places, self._new_workload(places)
            except Exception as error:
                self.space.failures[places] = error
        places, cause = next(iter(self.space.failures.items()))
        if isinstance(cause, InputError):
            raise cause
        raise InputError(
            "no choice of model_settings gave a model. With {settings}, it failed with {kind}: "
            "{error}",
            settings=self.space.label(places),
            kind=type(cause).__name__,
            error=cause,
        ) from cause

    def _measured(self, places: Places) -> ModelSize:
        """Makes the choice's workload, and returns the size of its model on the first batch."""
        first = self.first
        with seeded(first.seed, first.generators):
            if not (workload := self._workloads.get(places)):
                first.rewind_loaders()
                workload = self._new_workload(places)
                workload.share_weights_with(first)
            size = _size_of(workload, first.sample)
        self._workloads[places] = workload
        return size

    def __getstate__(self) -> dict[str, Any]:
        """A pickled race keeps its models, and nothing that may hold data."""
        return vars(self) | {"_make_model": None, "_workload_for": None}


def _model(make_model: Callable[..., Any], settings: dict[str, Any]) -> Any:
    return make_model(**with_new_containers(settings))


def _size_of(workload: Workload, batch: Batch) -> ModelSize:
    """Counts the work in a step, by calls of torch's functions, which no processor changes."""
    model, result_sizes = workload.model(workload.seed), list[int]()

    def note(_: str, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor):
            result_sizes.append(first.numel())
        return result

    # This pass shows whether the model takes the batches that all runs are scored on.
    workload.run(model, batch)
    with suppress(RuntimeError), Calls(note):
        workload.run(model, batch)
    shapes = shapes_of(trained_matrices(model))
    # The counter misses fused layers, such as an LSTM, which use each weight once a row at least.
    least = batch.rows * sum(rows * columns for rows, columns in shapes)
    return ModelSize(
        max(multiplications(partial(workload.run, model, batch)), least),
        len(result_sizes),
        sum(result_sizes),
        sum(map(Tensor.numel, trainable(model))),
        shapes,
        width_of(model),
    )
