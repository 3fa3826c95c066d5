"""Gradient descent, plain and with momentum."""

from typing import ClassVar

from gradrace.base.messages import say
from gradrace.rules.rule import Idle, Rule
from gradrace.rules.settings import NonNegative, Share
from gradrace.rules.step import State
from gradrace.tracing.functions import sign, where
from gradrace.tracing.value import Operand, Value


def average(old: Value, new: Value, decay: float) -> Value:
    """Returns an exponential moving average, one step on."""
    return decay * old + (1 - decay) * new


class GD(Rule):
    """Steps down the gradient of all rows."""

    _symbols = "θ −= ηg"

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        return param - lr * grad

    def _idle(self) -> Idle:
        return Idle()


class SGD(GD):
    """Steps down the gradient of one row."""

    _symbols = GD._symbols


class MBGD(GD):
    """Steps down the gradient of a mini-batch."""

    _symbols = GD._symbols


class Momentum(Rule):
    """Builds up speed along steady gradients.

    Polyak 1964. With `rate_inside`, v holds the step itself: v = γv + ηg. The two forms take the
    same path unless the rate changes.
    """

    _symbols = "v = γv + g;  θ −= ηv"
    _symbols_with_rate_inside: ClassVar[str] = "v = γv + ηg;  θ −= v"
    gamma: NonNegative = 0.9
    dampening: Share = 0.0
    rate_inside: bool = False

    def velocity(self, grad: Value, state: State, t: Value) -> Value:
        # As in torch.optim, the first gradient is not dampened.
        state.v = self.gamma * state.v + where(t == 1, 1, 1 - self.dampening) * grad
        return state.v

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        if self.rate_inside:
            return param - self.velocity(lr * grad, state, t)
        return param - lr * self.velocity(grad, state, t)

    def _idle(self) -> Idle:
        return Idle({"v": self.gamma}, self.gamma)

    def _update_in_symbols(self) -> str:
        symbols = self._symbols_with_rate_inside if self.rate_inside else self._symbols
        if not self.dampening:
            return symbols
        dampened = say("γv + (1 − dampening)g after the first step;")
        with_rate = say("γv + (1 − dampening)ηg after the first step;")
        return symbols.replace("γv + g;", dampened).replace("γv + ηg;", with_rate)


class Nesterov(Momentum):
    """Momentum that takes its gradient one step ahead.

    Nesterov 1983. The parameter tracked is the look-ahead point; `form="textbook"` reports the
    point that it looks ahead from.
    """

    _symbols = "v = γv + g;  θ −= η(g + γv)"
    _symbols_with_rate_inside = "v = γv + ηg;  θ −= ηg + γv"
    form: str = "lookahead"
    choices: ClassVar = {"form": ("lookahead", "textbook")}

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        if self.rate_inside:
            return param - (lr * grad + self.gamma * self.velocity(lr * grad, state, t))
        return param - lr * (grad + self.gamma * self.velocity(grad, state, t))

    def position(self, param: Value, state: State, lr: Value) -> Operand:
        if self.form == "lookahead":
            return param
        if self.rate_inside:
            return param + self.gamma * state.v
        return param + lr * self.gamma * state.v

    def _update_in_symbols(self) -> str:
        symbols = super()._update_in_symbols()
        if self.form == "lookahead":
            return symbols
        if self.rate_inside and self.dampening:
            return say("{symbols};  the position is θ + γv", symbols=symbols)
        if self.rate_inside:
            return say("g is taken at θ − γv;  v = γv + ηg;  θ −= v")
        if self.dampening or self.schedule.description():
            return say("{symbols};  the position is θ + ηγv", symbols=symbols)
        return say("g is taken at θ − ηγv;  v = γv + g;  θ −= ηv")


class Lion(Rule):
    """Moves by the sign of its momentum.

    Chen et al. 2023.
    """

    _symbols = "θ −= η sign(β₁m + (1−β₁)g);  m = β₂m + (1−β₂)g"
    beta1: Share = 0.9
    beta2: Share = 0.99
    _default_lr = 1e-4

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        direction = sign(average(state.m, grad, self.beta1))
        state.m = average(state.m, grad, self.beta2)
        return param - lr * direction

    def _idle(self) -> Idle:
        return Idle({"m": self.beta2}, 1.0, lasts_while="m")
