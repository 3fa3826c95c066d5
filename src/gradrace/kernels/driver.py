"""The one training loop. It knows neither the problem nor the rule."""

from gradrace.kernels.builder import INT, Builder, Num, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.maths import is_finite
from gradrace.kernels.pointers import Pointer

_FLUSH_TO_ZERO = 0x8000


def drive(
    k: Builder,
    until: Num,
    lanes: int,
    *,
    gradient: Callee | None,
    update: Callee | None,
    report: Callee,
    signals: Pointer,
    signal_stride: Num,
    positions: Pointer,
    size: Num,
    packs: Num,
    step: Pointer,
    taken: Pointer,
    marks: Pointer,
    path: Pointer,
    path_width: Num,
    stop: Pointer,
) -> None:
    """Steps from `step[0]` up to `until`, or until every run has broken.

    A run has broken when its entry in `signals`, a part of its gradient, is not finite. `taken`
    counts each run's steps before that. At each of the `marks`, which end in one that is never
    reached, the positions go to `path`, an array of (marks, size, path_width), and `step[1]`
    counts them. Without `gradient`, the caller has worked it out for a single step, and without
    `update` has taken that step too.
    """
    for t in k.range(step[0] + 1, until + 1):
        if gradient:
            gradient(t)
        k.return_if(stop.is_set())
        alive = Variable(k.constant(0, INT, lanes))
        for pack in k.range(0, packs):
            last = signals.load(pack * signal_stride, lanes)
            before = taken.load(pack * lanes, lanes)
            sound = is_finite(last) & (before == t - 1)
            taken[pack * lanes] = select(sound, t, before)
            alive.value += sound.astype(INT)
        k.return_if(alive.value.sum() == 0)
        if update:
            update(t)
        step[0] = t
        with k.when((marks[step[1]] == t) | (t == until)):
            report(t)
        with k.when(marks[step[1]] == t):
            for pack in k.range(0, packs):
                for index in k.range(0, size):
                    position = positions.load((pack * size + index) * lanes, lanes)
                    path[(step[1] * size + index) * path_width + pack * lanes] = position
            step[1] += 1


def without_denormals(k: Builder, until: Num, *, work: Callee, settings: Pointer) -> None:
    """Calls `work` with denormal numbers taken as 0.

    A run that falls to 0 would otherwise linger among them, and x86 is slow at them.
    """
    k.call("llvm.x86.sse.stmxcsr", None, settings.ir)
    settings[1] = settings[0] | _FLUSH_TO_ZERO
    k.call("llvm.x86.sse.ldmxcsr", None, (settings + 1).ir)
    work(until)
    k.call("llvm.x86.sse.ldmxcsr", None, settings.ir)
