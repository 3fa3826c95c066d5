"""Catches a weight up on the steps in which its gradient was 0.

A window of steps is tabulated from the rule's own clock. Over a span of them, a weight's moves form
a geometric series but for the schedule and the bias corrections, which the table sums. One step of
the rule's own program, taken where the series has its centre of mass, gives the series its size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradrace.kernels import maths
from gradrace.kernels.builder import INT, Builder, Num, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.update import LISTED_AT_ONCE, listed_in_vectors, tick
from gradrace.rules.step import Staged

# What a row of the table of steps holds before the clock's coefficients. Sums run to its end.
STEP_FIELDS = _MOVES, _PER_MOVE, _SHRINKS, _SHRINK_SQUARES = range(4)
# A row of the table of spans, by length, before the root of each state's decay over the span.
SPAN_FIELDS = _FADE, _CENTRE, _UNFADE = range(3)
# Early in a run, bias corrections change fast, so a span is cut to this share of the steps so far.
_EARLY_SHIFT = 3
_NEAR_SPANS = 256


class Shape(NamedTuple):
    """The parts of the closed form that a rule needs."""

    decaying: tuple[str, ...]
    moves: bool
    divides: bool
    shrinks: bool
    lasts_while: str | None


def _coefficients(staged: Staged) -> list[str]:
    """Returns the names of the clock's results that change from step to step."""
    clock = staged.clock
    inputs = {name: name == "t" or name.startswith("state.") for name in clock.inputs}
    varies = clock.run(inputs, lambda _, *args: any(args), lambda _: False)
    return [name for name in staged.element.inputs if varies.get(name)]


def step_width(staged: Staged) -> int:
    """Returns the number of fields in a row of the table of steps."""
    return len(STEP_FIELDS) + len(_coefficients(staged))


def spans(length: int, ratio: float, decays: Sequence[float], dtype: Any) -> NDArray[np.float64]:
    """Returns the table of spans, with a row for each length up to `length`."""
    steps = np.arange(length + 1.0)
    with np.errstate(all="ignore"):
        fades = ratio**steps
        # The mean step of each span, weighted by its move, and then rounded.
        centres = np.append(1, (steps[1:] * fades[:-1]).cumsum() / fades[:-1].cumsum()) + 0.5
        unfades = 1 / fades[centres.astype(int) - 1]
        table = np.column_stack([fades, centres, unfades, *(d ** (steps / 2) for d in decays)])
    return np.where(table < np.finfo(dtype).tiny, 0, table)


def _idle_step(staged: Staged, given: Mapping[str, Num], like: Num, rest: float) -> dict[str, Num]:
    """Emits one step with a gradient of 0. State that is not given has the value `rest`."""
    inputs = {name: like.like(rest if "." in name else 0) for name in staged.element.inputs}
    return maths.emit(staged.element, {**inputs, **given}, like)


def tabulate(
    k: Builder,
    t: Num,
    staged: Staged,
    *,
    scalars: Mapping[str, Pointer],
    spares: Mapping[str, Pointer],
    steps: Pointer,
    window: Pointer,
    period: Num,
    last_step: Num,
    ratio: Num,
) -> None:
    """Fills the table from step `t` to the next multiple of `period`, which `window` then holds."""
    width, one = step_width(staged), ratio.like(1)
    window[0], window[1] = t, maths.minimum((t // period + 1) * period, last_step)
    length = window[1] - t
    for name, spare in spares.items():
        spare[0] = scalars[name][0]
    for at in k.range(1, length + 1):
        clock, row = tick(staged, t + at, {**scalars, **spares}), steps + at * width
        for name, spare in spares.items():
            spare[0] = clock[name]
        for place, name in enumerate(_coefficients(staged), len(STEP_FIELDS)):
            row[place] = clock[name]
        row[_MOVES] = _idle_step(staged, {**clock, "lr": one}, one, 0.5)["param"]
        row[_SHRINKS] = 1 - _idle_step(staged, {**clock, "lr": one, "param": one}, one, 0)["param"]
    sums = [Variable(one.like(0)) for _ in range(3)]
    for back in k.range(0, length + 1):
        row = steps + (length - back) * width
        move, shrink = row[_MOVES], row[_SHRINKS]
        row[_PER_MOVE] = select(maths.absolute(move) > 1e-290, 1 / move, 0)
        row[_MOVES], row[_SHRINKS], row[_SHRINK_SQUARES] = (each.value for each in sums)
        sums[0].value = move + ratio * sums[0].value
        sums[1].value += shrink
        sums[2].value += shrink * shrink


def roll(
    k: Builder, t: Num, *, update: Callee, settle: Callee, tabulate: Callee, window: Pointer
) -> None:
    """Takes step `t` and, where the table ends, brings every weight up to date and starts anew."""
    update(t)
    with k.when(t == window[1]):
        settle(t)
        tabulate(t)


@dataclass(frozen=True)
class _Row:
    """A row of a table for each lane of `offsets`."""

    table: Pointer
    offsets: Num

    def __getitem__(self, field: int) -> Num:
        return (self.table + field).gather(self.offsets.each())


@dataclass(frozen=True)
class _Weight:
    """A pack's parameter, or several of a run alone. Steps count from the table's start."""

    staged: Staged
    steps: Pointer
    spans: Pointer
    values: Mapping[str, Variable]
    lr: Num
    tiny: Num
    horizon: Num
    # The coefficients that are the same at every step.
    fixed: Mapping[str, Num]

    def row(self, at: Num) -> _Row:
        return _Row(self.steps, at * step_width(self.staged))

    def step(self, at: Num, given: Mapping[str, Num]) -> dict[str, Num]:
        names = enumerate(_coefficients(self.staged), len(STEP_FIELDS))
        clock = {name: self.row(at)[place] for place, name in names}
        return _idle_step(self.staged, {**self.fixed, **clock, **given, "lr": self.lr}, self.lr, 0)

    def replay(self, at: Num) -> None:
        """Takes one idle step as it is."""
        now = {name: each.value for name, each in self.values.items()}
        for name, result in self.step(at, now).items():
            self.values[name].value = result

    def prefetch(self, shape: Shape, start: Num, length: Num) -> None:
        width = step_width(self.staged)
        (self.steps + start * width).prefetch(level=1)
        centre = self._span(shape, maths.minimum(length, self.horizon))[_CENTRE].astype(INT)
        for field in (0, width - 1):
            (self.steps + ((start + (centre if shape.divides else 1)) * width + field)).prefetch(1)

    def leap(self, shape: Shape, start: Num, length: Num) -> None:
        """Takes `length` idle steps at once, by the closed form."""
        dtype, param = self.lr.dtype, self.values["param"]
        before, after = self.row(start), self.row(start + length)
        state = self._decayed(shape, lambda field: self._power(shape, length, field))
        ended = {
            name: select(maths.absolute(value) < self.tiny, 0, value)
            for name, value in state.items()
        }
        if shape.shrinks:
            # Unequal shrinkings count as fewer equal ones, which is right to second order.
            total, squares = (before[at] - after[at] for at in (_SHRINKS, _SHRINK_SQUARES))
            each = select(total > 0, squares / total, 0)
            kept = self._log_kept(each) * select(each > 0, total / each, 0).astype(dtype)
            param.value *= maths.exp(kept)
        if shape.moves:
            span = self._span(shape, maths.minimum(length, self.horizon))
            centre, unfade, sampled = length.like(1), self.steps[0].like(1), self._state()
            if shape.divides:
                centre = span[_CENTRE].astype(INT)
                centre = select(self.row(start + centre)[_PER_MOVE] != 0, centre, 1)
                unfade = select(centre > 1, span[_UNFADE], 1)
                sampled = self._decayed(shape, self._span(shape, centre - 1).__getitem__)
            move = self.step(start + centre, sampled)["param"]
            moves = before[_MOVES] - self._power(shape, length, _FADE) * after[_MOVES]
            scale = self.row(start + centre)[_PER_MOVE] * unfade
            times = Variable(self.lr.like((moves * scale).astype(dtype)))
            if name := shape.lasts_while:
                self._cut_short(shape, start, length, ended[name], scale, times)
            if shape.shrinks:
                first = self._log_kept(before[_SHRINKS] - self.row(start + 1)[_SHRINKS])
                later = kept - first * (span[_CENTRE] - 0.5).astype(dtype)
                move *= maths.exp(maths.minimum(later, 0))
            param.value += select(length > 0, move * times.value, 0)
        for name in shape.decaying:
            self.values[name].value = ended[name]

    def _span(self, shape: Shape, length: Num) -> _Row:
        return _Row(self.spans, length * (len(SPAN_FIELDS) + len(shape.decaying)))

    def _power(self, shape: Shape, length: Num, field: int) -> Num:
        """Returns a decay over `length` steps, as the product of two rows of the table.

        In that way only a few rows are ever read, and those stay in the cache.
        """
        low = length & _NEAR_SPANS - 1
        return self._span(shape, low)[field] * self._span(shape, length - low)[field]

    def _state(self) -> dict[str, Num]:
        return {name: each.value for name, each in self.values.items() if "." in name}

    def _decayed(self, shape: Shape, roots: Callable[[int], Num]) -> dict[str, Num]:
        state = self._state()
        for place, name in enumerate(shape.decaying, len(SPAN_FIELDS)):
            # In two halves, since the whole factor may underflow where the state does not.
            root = roots(place).astype(self.lr.dtype)
            state[name] = state[name] * root * root
        return state

    def _log_kept(self, shrink: Num) -> Num:
        """Returns the logarithm of the share of a weight that one step of weight decay leaves."""
        lost = self.lr * shrink.astype(self.lr.dtype)
        return select(lost < 1, maths.log1p(-lost), maths.log(lost - 1 + self.tiny))

    def _cut_short(
        self, shape: Shape, start: Num, length: Num, ended: Num, scale: Num, times: Variable
    ) -> None:
        """Ends the move early in the lanes whose state reaches 0 on the way."""
        assert shape.lasts_while
        k, size = start.k, maths.absolute(self.values[shape.lasts_while].value)
        stops = (ended == 0) & (size > 0)
        with k.when(stops.any()):
            place = len(SPAN_FIELDS) + shape.decaying.index(shape.lasts_while)
            rate = maths.log(self._span(shape, k.integer(1))[place]) * -2
            height = maths.log(size.astype(np.float64)) - maths.log(self.tiny.astype(np.float64))
            lives = select(stops, height / rate + 1, 0)
            taken = select(lives < length.astype(np.float64), lives.astype(INT), length)
            ends = self.row(taken + start)[_MOVES]
            short = ((self.row(start)[_MOVES] - ends) * scale).astype(size.dtype)
            times.value = select(stops, short, times.value)


def catch_up(
    k: Builder,
    t: Num,
    staged: Staged,
    shape: Shape | None,
    lanes: int,
    stride: int,
    *,
    scalars: Mapping[str, Pointer],
    arrays: Mapping[str, Pointer],
    rates: Pointer,
    touched: Pointer,
    lasts: Pointer,
    about_to_step: Num,
    steps: Pointer,
    spans: Pointer,
    window: Pointer,
    longest: Num,
    horizon: Num,
) -> None:
    """Brings the listed parameters to where step `t` leaves them. `lasts` holds where they were.

    Without a `shape`, each step is replayed. Until `horizon` steps have passed, one leap covers at
    most `longest`.
    """
    width = LISTED_AT_ONCE if shape and lanes == 1 else 1
    origin, lr = window[0], rates.load(0, lanes).spread(max(lanes, width))
    now, tiny = t - origin, lr.like(float(np.finfo(lr.dtype).tiny))
    fixed = {
        name: value.astype(lr.dtype)
        for name, value in tick(staged, t, scalars).items()
        if name not in _coefficients(staged) and "." not in name
    }

    def listed(width: int) -> Iterator[tuple[list[Num], Num, list[Num]]]:
        for indices in listed_in_vectors(touched + 1, k.integer(touched[0]), width):
            places = [index * (stride * lr.dtype.itemsize // 4) for index in indices]
            # The steps wrap round in 32 bits, which a table never spans.
            yield indices, now - k.integer(t.astype(np.int32) - lasts.gather(places)), places

    if shape and shape.moves:
        for _, began, _ in listed(1):
            _Weight(staged, steps, spans, {}, lr, tiny, horizon, {}).prefetch(
                shape, began, now - began
            )
    for indices, began, places in listed(width):
        lasts.scatter(places, (t + about_to_step).astype(np.int32).spread(width))
        at = [index * stride for index in indices]
        values = {
            name: Variable(array.load(at[0], lanes) if lanes > 1 else array.gather(at))
            for name, array in arrays.items()
        }
        weight = _Weight(staged, steps, spans, values, lr, tiny, horizon, fixed)
        if shape is None:
            for step in k.range(began + 1, now + 1):
                weight.replay(step)
        else:
            done, again = Variable(began), Variable(k.constant(True, np.bool_))
            with k.repeat_while(lambda again=again: again.value):  # type: ignore[misc]
                start, left = done.value, now - done.value
                most = maths.minimum(maths.maximum((origin + start) >> _EARLY_SHIFT, 1), longest)
                free = (most >= horizon) | (start - began >= horizon) | (origin + start == 0)
                length = select(free, left, maths.minimum(left, most)) if shape.divides else left
                weight.leap(shape, start, length)
                done.value, again.value = start + length, (length < left).any()
        for name, each in values.items():
            if lanes > 1:
                arrays[name][at[0]] = each.value
            else:
                arrays[name].scatter(at, each.value)
