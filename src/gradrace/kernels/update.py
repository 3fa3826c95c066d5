"""Kernels that apply a rule's traced step to packs of runs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypedDict

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.pointers import Pointer
from gradrace.rules.step import Staged
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import is_run_wide

# The list of touched parameters, and their gradients, need room for this many more.
LISTED_AT_ONCE = 8


class Spans(TypedDict):
    """Stretches of lanes that differ in their settings. Each scalar then has an entry for each."""

    count: Num
    # The first lane of each, and then the end.
    starts: Pointer
    # Room for the clock's results: a row of `width` lanes for each.
    table: Pointer
    width: Num


def tick(staged: Staged, t: Num, scalars: Mapping[str, Pointer]) -> dict[str, Num]:
    """Returns the clock's results for step `t`, in float64."""
    now = t.astype(np.float64)
    inputs = {name: pointer[0] for name, pointer in scalars.items()}
    return maths.emit(staged.clock, {**inputs, "t": now}, now)


def _tick_and_carry(staged: Staged, t: Num, scalars: Mapping[str, Pointer]) -> dict[str, Num]:
    clock = tick(staged, t, scalars)
    for name in clock.keys() & scalars.keys():
        scalars[name][0] = clock[name]
    return clock


def _coefficients(
    t: Num, staged: Staged, lanes: int, scalars: Mapping[str, Pointer], spans: Spans | None
) -> Callable[[Num], dict[str, Num]]:
    """Runs the clock, and gives a function from a pack to its results."""
    if not spans:
        clock = _tick_and_carry(staged, t, scalars)
        return lambda _: clock
    names = [name for name, _ in staged.clock.outputs if "." not in name]
    rows = {name: spans["table"] + place * spans["width"] for place, name in enumerate(names)}
    for span in t.k.range(0, spans["count"]):
        clock = _tick_and_carry(staged, t, {name: at + span for name, at in scalars.items()})
        # A whole vector may overhang into the next span, which is written afterwards.
        for lane in t.k.range(spans["starts"][span], spans["starts"][span + 1], lanes):
            for name, row in rows.items():
                row[lane] = clock[name].astype(row.dtype).spread(lanes)
    return lambda pack: {name: row.load(pack * lanes, lanes) for name, row in rows.items()}


class Tensors(TypedDict):
    """How a run's parameters divide into tensors."""

    count: Num
    # Each one's first parameter, and then the end.
    starts: Pointer
    # 0 for one that steps elsewhere, though it counts in reductions over the run.
    moves: Pointer
    # Room for the reductions over each tensor, in float64.
    totals: Pointer
    # Where the reductions over the whole run are left, for the tensors that step elsewhere.
    shared: Mapping[str, Pointer]


def update(
    k: Builder,
    t: Num,
    staged: Staged,
    lanes: int,
    stride: int,
    *,
    scalars: Mapping[str, Pointer],
    arrays: Mapping[str, Pointer],
    rates: Pointer,
    size: Num,
    packs: Num,
    touched: Pointer | None,
    spans: Spans | None = None,
    tensors: Tensors | None = None,
    carry: Mapping[str, Pointer] | None = None,
) -> None:
    """Takes step `t`. `arrays`, `scalars` and `carry` hold the inputs by name, and the results.

    With `touched`, a count and a list, only those parameters of one pack move. They lie `stride`
    apart, and their gradients are in the order of the list.
    """
    coefficients = _coefficients(t, staged, lanes, scalars, spans)
    if touched:
        size = k.integer(touched[0])
    for pack in k.range(0, packs):
        mine = {name: array + pack * size * lanes for name, array in arrays.items()}
        shared = {**coefficients(pack), "lr": rates.load(pack * lanes, lanes)}
        shared |= {name: at.load(pack * lanes, lanes) for name, at in (carry or {}).items()}
        step = _PackStep(staged, mine, shared, size, lanes, tensors)
        for program in staged.passes:
            step.reduce(program)
        for name, place in tensors["shared"].items() if tensors else ():
            place[0] = step.shared[name]
        if touched:
            _apply_listed(staged, mine, step.shared, touched + 1, size, lanes, stride)
        else:
            step.move()
        if staged.carry and carry:
            like = k.constant(0, np.float64, lanes)
            for name, value in maths.emit(staged.carry, step.shared, like).items():
                carry[name][pack * lanes] = value


class _PackStep:
    """Emits one pack's passes over its parameters."""

    def __init__(
        self,
        staged: Staged,
        arrays: Mapping[str, Pointer],
        shared: dict[str, Num],
        size: Num,
        lanes: int,
        tensors: Tensors | None,
    ) -> None:
        self.staged, self.arrays, self.shared = staged, arrays, shared
        self.size, self.lanes, self.tensors = size, lanes, tensors
        # A run alone fills the vector with its parameters instead.
        self.width = lanes if lanes > 1 else full_lanes(arrays["grad"].dtype) // 2
        names = (name for program in staged.passes for name, _ in program.outputs)
        self._by_tensor = [name for name in names if tensors and not is_run_wide(name)]

    def reduce(self, program: Program) -> None:
        k, names = self.size.k, [name for name, _ in program.outputs]
        whole = {name: Variable(k.constant(0, np.float64, self.lanes)) for name in names}
        for tensor, first, end, given in self._each_tensor():
            parts = {name: Variable(k.constant(0, np.float64, self.width)) for name in names}
            for places, used in self._vectors(first, end):
                loaded = self._load(places, used, ["grad", *program.inputs])
                for name, value in maths.emit(program, given | loaded, loaded["grad"]).items():
                    value = value if used is None else select(used, value, 0)
                    parts[name].value = maths.gathered(name, parts[name].value, value)
            for name, part in parts.items():
                found = part.value if self.lanes > 1 else maths.across_lanes(name, part.value)
                whole[name].value = maths.gathered(name, whole[name].value, found)
                if name in self._by_tensor:
                    self._total(tensor, name)[0] = found
        self.shared |= {name: total.value for name, total in whole.items()}

    def move(self) -> None:
        for tensor, first, end, given in self._each_tensor():
            if self.tensors:
                end = select(self.tensors["moves"][tensor] != 0, end, first)
            for places, used in self._vectors(first, end):
                loaded = self._load(places, used, places)
                for name, new in maths.emit(
                    self.staged.element, given | loaded, loaded["grad"]
                ).items():
                    places[name].store_where(used, new)

    def _each_tensor(self) -> Iterator[tuple[Num, Num, Num, dict[str, Num]]]:
        """Emits a loop over the tensors. It yields each one's number, start, end and inputs."""
        k = self.size.k
        if not self.tensors:
            yield k.integer(0), k.integer(0), self.size, self.shared
            return
        for tensor in k.range(0, self.tensors["count"]):
            totals = {
                name: self._total(tensor, name).load(0, self.lanes) for name in self._by_tensor
            }
            starts = self.tensors["starts"]
            yield tensor, starts[tensor], starts[tensor + 1], self.shared | totals

    def _total(self, tensor: Num, name: str) -> Pointer:
        assert self.tensors
        place = tensor * len(self._by_tensor) + self._by_tensor.index(name)
        return self.tensors["totals"] + place * self.lanes

    def _vectors(self, first: Num, end: Num) -> Iterator[tuple[dict[str, Pointer], Num | None]]:
        """Emits a loop over vectors of parameters. It yields their arrays, and perhaps a mask.

        The last vector needs the mask, since PyTorch's arrays have no room to spare.
        """
        k, lanes, width = self.size.k, self.lanes, self.width
        for at in k.range(first * lanes, end * lanes - (width - 1), width):
            yield {name: array + at for name, array in self.arrays.items()}, None
        if lanes == 1:
            with k.when((rest := (end - first) % width) > 0):
                last = {name: array + (end - rest) for name, array in self.arrays.items()}
                yield last, k.ramp(width) < rest

    def _load(
        self, places: Mapping[str, Pointer], used: Num | None, names: Collection[str]
    ) -> dict[str, Num]:
        return {
            name: place.load(0, self.width) if used is None else place.load_where(used)
            for name, place in places.items()
            if name in names
        }


def _apply(
    staged: Staged, places: Mapping[str, Pointer], shared: Mapping[str, Num], width: int
) -> None:
    loaded = {name: place.load(0, width) for name, place in places.items()}
    for name, result in maths.emit(staged.element, {**shared, **loaded}, loaded["param"]).items():
        places[name][0] = result


def listed_in_vectors(listed: Pointer, count: Num, width: int) -> Iterator[list[Num]]:
    """Emits a loop over the listed parameters, `width` at a time, for a run that is alone.

    The last one is repeated to fill the last vector.
    """
    listed[count] = listed[count - 1].spread(width)
    for place in count.k.range(0, count, width):
        yield [count.k.integer(listed[place + lane]) for lane in range(width)]


def _apply_listed(
    staged: Staged,
    arrays: Mapping[str, Pointer],
    shared: Mapping[str, Num],
    listed: Pointer,
    count: Num,
    lanes: int,
    stride: int,
) -> None:
    k, grads = count.k, arrays["grad"]
    if lanes > 1:
        for one in k.range(0, count):
            places = {
                name: array + k.integer(listed[one]) * stride for name, array in arrays.items()
            }
            _apply(staged, places | {"grad": grads + one * lanes}, shared, lanes)
        return
    grads[count] = grads[count - 1].spread(LISTED_AT_ONCE)
    place = Variable(k.integer(0))
    for indices in listed_in_vectors(listed, count, LISTED_AT_ONCE):
        at = [index * stride for index in indices]
        loaded = {name: array.gather(at) for name, array in arrays.items() if name != "grad"}
        loaded["grad"] = grads.load(place.value, LISTED_AT_ONCE)
        place.value += LISTED_AT_ONCE
        for name, new in maths.emit(staged.element, {**shared, **loaded}, loaded["grad"]).items():
            arrays[name].scatter(at, new)


def report(
    k: Builder,
    t: Num,
    staged: Staged,
    lanes: int,
    stride: int,
    *,
    scalars: Mapping[str, Pointer],
    arrays: Mapping[str, Pointer],
    rates: Pointer,
    size: Num,
    packs: Num,
    positions: Pointer,
    settle: Callee | None,
    spans: Spans | None,
) -> None:
    """Writes the point to report after step `t`, once `settle` has brought all up to date."""
    if settle:
        settle(t)
    coefficients = _coefficients(t, staged, lanes, scalars, spans)
    for pack in k.range(0, packs):
        shared = {**coefficients(pack), "lr": rates.load(pack * lanes, lanes)}
        for at in k.range(pack * size, (pack + 1) * size):
            loaded = {name: array.load(at * stride, lanes) for name, array in arrays.items()}
            results = maths.emit(staged.element, {**shared, **loaded}, loaded["param"])
            positions[at * lanes] = results["param"]


def scatter(
    k: Builder,
    t: Num,
    lanes: int,
    *,
    gradient: Callee,
    touched: Pointer,
    listed: Pointer,
    grads: Pointer,
) -> None:
    """Turns the gradient of a step on sparse rows into a dense one. `grads` starts as 0."""
    zero = k.constant(0, grads.dtype, lanes)
    for one in k.range(0, k.integer(touched[0])):
        grads[k.integer(touched[one + 1]) * lanes] = zero
    gradient(t)
    for one in k.range(0, k.integer(touched[0])):
        grads[k.integer(touched[one + 1]) * lanes] = listed.load(one * lanes, lanes)
