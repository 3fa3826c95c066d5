"""Kernels that apply a rule's traced step to packs of runs."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.lanes import full_lanes
from gradrace.rules.step import Staged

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
    """The clock's results for step `t`, in float64."""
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
    names = [name for name, _ in staged.clock.outputs if name in staged.element.inputs]
    rows = {name: spans["table"] + place * spans["width"] for place, name in enumerate(names)}
    for span in t.k.range(0, spans["count"]):
        clock = _tick_and_carry(staged, t, {name: at + span for name, at in scalars.items()})
        # A whole vector may overhang into the next span, which is written afterwards.
        for lane in t.k.range(spans["starts"][span], spans["starts"][span + 1], lanes):
            for name, row in rows.items():
                row[lane] = clock[name].astype(row.dtype).spread(lanes)
    return lambda pack: {name: row.load(pack * lanes, lanes) for name, row in rows.items()}


def _clip_factor(k: Builder, grad: Pointer, size: Num, lanes: int, limit: Num) -> Num:
    """Dividing by the largest entry first keeps a huge gradient's norm from overflowing."""
    largest = Variable(k.constant(np.finfo(grad.dtype).tiny, grad.dtype, lanes))
    for index in k.range(0, size):
        largest.value = maths.maximum(
            maths.absolute(grad.load(index * lanes, lanes)), largest.value
        )
    unit = 1 / largest.value.astype(np.float64)
    squares = Variable(unit.like(0))
    for index in k.range(0, size):
        share = grad.load(index * lanes, lanes).astype(np.float64) * unit
        squares.value += share * share
    factor = limit * unit / maths.sqrt(squares.value)
    return select(factor < 1, factor, 1)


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
    limits: Pointer | None = None,
) -> None:
    """Takes step `t`. `arrays` and `scalars` hold the program's inputs by name, and its results.

    With `touched`, a count and a list, only those parameters of one pack move. They lie `stride`
    apart, and their gradients are in the order of the list. `limits` has each lane's for clipping.
    """
    coefficients = _coefficients(t, staged, lanes, scalars, spans)
    if touched:
        size = k.integer(touched[0])
    dtype = rates.dtype
    for pack in k.range(0, packs):
        own = {name: array + pack * size * lanes for name, array in arrays.items()}
        shared = {**coefficients(pack), "lr": rates.load(pack * lanes, lanes)}
        if limits:
            limit = limits.load(pack * lanes, lanes)
            shared["grad_scale"] = _clip_factor(k, own["grad"], size, lanes, limit)
        if touched:
            _apply_listed(staged, own, shared, touched + 1, size, lanes, stride)
            continue
        # A run alone fills the vector with its parameters instead.
        width = lanes if lanes > 1 else full_lanes(dtype) // 2
        for at in k.range(0, size * lanes - (width - 1), width):
            _apply(staged, {name: array + at for name, array in own.items()}, shared, width)
        if lanes == 1:
            with k.when((rest := size % width) > 0):
                last = {name: array + (size - rest) for name, array in own.items()}
                _apply_where(staged, last, shared, k.ramp(width) < rest)


def _apply(
    staged: Staged, places: Mapping[str, Pointer], shared: Mapping[str, Num], width: int
) -> None:
    loaded = {name: place.load(0, width) for name, place in places.items()}
    for name, result in maths.emit(staged.element, {**shared, **loaded}, loaded["param"]).items():
        places[name][0] = result


def _apply_where(
    staged: Staged, places: Mapping[str, Pointer], shared: Mapping[str, Num], used: Num
) -> None:
    """The arrays may be PyTorch's own, and end where the parameters do."""
    loaded = {name: place.load_where(used) for name, place in places.items()}
    for name, result in maths.emit(staged.element, {**shared, **loaded}, loaded["param"]).items():
        places[name].store_where(used, result)


def listed_in_vectors(listed: Pointer, count: Num, width: int) -> Iterator[list[Num]]:
    """A run alone fills a vector with parameters. The last is repeated to fill the last vector."""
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
            places = {name: own + k.integer(listed[one]) * stride for name, own in arrays.items()}
            _apply(staged, places | {"grad": grads + one * lanes}, shared, lanes)
        return
    grads[count] = grads[count - 1].spread(LISTED_AT_ONCE)
    place = Variable(k.integer(0))
    for indices in listed_in_vectors(listed, count, LISTED_AT_ONCE):
        at = [index * stride for index in indices]
        loaded = {name: own.gather(at) for name, own in arrays.items() if name != "grad"}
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
