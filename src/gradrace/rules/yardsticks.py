"""Methods that can join a race for comparison, though they are not element-wise rules."""

from gradrace.base.errors import InputError
from gradrace.rules.rule import Rule
from gradrace.rules.step import State
from gradrace.tracing.value import Value


class Yardstick(Rule):
    """It has a rule's name and rate, and `racing.yardsticks` takes its steps."""

    def __init__(self, lr: float | str | None = None, **settings: object) -> None:
        if settings:
            raise InputError(f"{self.name} has no setting {next(iter(settings))!r}.")
        super().__init__(lr)

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        return param


class Newton(Yardstick):
    """Steps to where the Hessian says the gradient is 0, be it a saddle."""

    _symbols = "θ −= ηH⁻¹g, with H the Hessian"


class LBFGS(Yardstick):
    """SciPy's L-BFGS, which finds its own step sizes."""


YARDSTICKS: dict[str, type[Rule]] = {kind.name: kind for kind in (Newton, LBFGS)}
