"""A pack of runs on sparse rows, with the calls that catch up on idle steps."""

from __future__ import annotations

import math

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.packs import Packs, named
from gradrace.kernels import idle, lanes
from gradrace.kernels.call import Call, bind
from gradrace.kernels.threads import StopFlag
from gradrace.kernels.update import LISTED_AT_ONCE, update
from gradrace.problems.problem import Gradient, Listed, Sampling, Touches
from gradrace.rules.rule import Idle

# Bringing every weight up to date, once a period, may cost this share of the steps between.
_SETTLING_SHARE = 1 / 8
_PERIODS = 2**10, 2**20
# One leap over idle steps may shrink a divisor by this share, until the moves have faded by _FADED.
_DIVISOR_CHANGE, _FADED = 0.1, 1e-7


def period(size: int, touches: Touches) -> int:
    """Returns the steps between two points at which all weights are brought up to date.

    A stop at such a point changes no bit.
    """
    steps = size / touches.usual / _SETTLING_SHARE
    return int(np.clip(2 ** math.ceil(math.log2(steps)), *_PERIODS))


class SparsePack(Packs):
    """A step moves only the parameters in its rows. Each lies beside its state, to come with it."""

    def _laid_out(self, values: dict[str, Array]) -> dict[str, Array]:
        params, rule = values["param"], self._runs.recipe.rule
        self._rests = rule.closed_form() == Idle() and not rule.weight_decay
        fields = len(values) + (not self._rests)
        records = lanes.zeros((1, len(params), fields, self.packing.lanes), params.dtype)
        self._lasts = records.view(np.int32)[0, :, -1, 0]
        for place, array in enumerate(values.values()):
            if array.strides[-1] or array[:, 0].any():
                self.packing.fill(records[:, :, place], array)
        return {name: records[:, :, place] for place, name in enumerate(values)}

    def _bind(self, problem: Gradient, sampling: Sampling, stop: StopFlag) -> None:
        rule, touches = self._runs.recipe.rule, problem.touches(sampling.batch_size)
        assert touches
        touched, grads = self._listed(touches)
        arrays = {**self._arrays, "grad": grads}
        self.update = self._call(update, self._step.update, arrays, touched=touched)
        form, catch_up = rule.closed_form(), None
        if not self._rests:
            catch_up = self._bind_idle(form, touched, period(self.shape["size"], touches))
        with np.errstate(over="ignore"):
            gains = self._rates / (1 - form.ratio if form and form.ratio < 1 else 1)
        listed = Listed(self._arrays["param"], self._stride, touched, grads, catch_up, gains)
        self.gradient = touches.bind(listed, sampling, stop)

    def _bind_idle(self, form: Idle | None, touched: Array, period: int) -> Call:
        runs, staged, size = self._runs, self._step.update, self.shape["size"]
        length, shape, spans = min(period, self._last_step), None, np.zeros(0)
        if form:
            decays = {
                name: decay for name, decay in named(form.decays).items() if name in self._arrays
            }
            lasts_while = form.lasts_while and f"state.{form.lasts_while}"
            shrinks = bool(runs.recipe.rule.weight_decay)
            shape = idle.Shape(
                tuple(decays), form.drive > 0, form.divisor is not None, shrinks, lasts_while
            )
            spans = idle.spans(length, form.ratio, list(decays.values()), self._rates.dtype)
        tables = {
            "steps": np.zeros((length + 1, idle.step_width(staged))),
            "window": np.zeros(2, np.int64),
        }
        self._lasts[:] = np.int64(runs.step).astype(np.int32)

        def catch_up(listed: Array, about_to_step: int) -> Call:
            return bind(
                idle.catch_up,
                staged,
                shape,
                self.packing.lanes,
                self._stride,
                scalars=self._scalars,
                arrays=self._arrays,
                rates=self._rates,
                touched=listed,
                lasts=self._lasts,
                about_to_step=about_to_step,
                spans=spans,
                **tables,
                **_leaps(form),
            )

        tabulate = bind(
            idle.tabulate,
            staged,
            scalars=self._scalars,
            spares={name: np.zeros(1) for name in named(self._carry)},
            **tables,
            period=period,
            last_step=self._last_step,
            ratio=float(form.ratio if form else 0),
        )
        tabulate(runs.step)
        every = np.arange(-1, size + LISTED_AT_ONCE, dtype=np.int32)
        every[0] = size
        self._settle = catch_up(every, 0)
        self.update = bind(
            idle.roll,
            update=self.update,
            settle=self._settle,
            tabulate=tabulate,
            window=tables["window"],
        )
        return catch_up(touched, 1)


def _leaps(form: Idle | None) -> dict[str, int]:
    """Returns the longest leap over idle steps, and the steps after which any leap will do.

    A divisor's eps spoils the geometric series, the more the further the divisor shrinks.
    """
    if not (form and form.drive):
        return {"longest": 1, "horizon": 1}
    fading, shrinking = (max(-math.log(rate), 1e-12) for rate in (form.ratio, form.divisor or 1))
    return {
        "longest": max(int(_DIVISOR_CHANGE / shrinking), 1),
        "horizon": math.ceil(-math.log(_FADED) / fading),
    }
