"""Rules that give each parameter a step size of its own."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from gradrace.base.messages import say, translatable, translated
from gradrace.rules.classic import average
from gradrace.rules.rule import Idle, Rule
from gradrace.rules.settings import Decay, NonNegative, Share
from gradrace.rules.step import State
from gradrace.tracing.functions import maximum, sqrt, where
from gradrace.tracing.value import Value


class _DividesByRoot(Rule):
    """The base of rules that divide their step by the root of squared gradients."""

    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0

    def root(self, squares: Value) -> Value:
        return sqrt(squares + self.eps_root if self.eps_root else squares) + self.eps

    def _update_in_symbols(self) -> str:
        return ";  ".join([translated(self._symbols), *self._variations()])

    def _variations(self) -> Iterator[str]:
        """Yields each way in which the settings change the usual formula."""
        if self.eps_root:
            yield say("eps_root is added under the root")


class Adagrad(_DividesByRoot):
    """Divides by the root of all squared gradients so far.

    Duchi, Hazan and Singer 2011.
    """

    _symbols = "s += g²;  θ −= ηg / (√s + ε)"
    lr_decay: NonNegative = 0.0
    initial_accumulator: NonNegative = 0.0
    _default_lr = 1e-2

    def initial(self) -> Mapping[str, float]:
        return {"s": self.initial_accumulator}

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        state.s = state.s + grad**2
        return param - lr / (1 + (t - 1) * self.lr_decay) * grad / self.root(state.s)

    def _idle(self) -> Idle:
        return Idle()

    def _variations(self) -> Iterator[str]:
        yield from super()._variations()
        if self.lr_decay:
            yield say("η is divided by 1 + (t − 1) lr_decay")


class RMSprop(_DividesByRoot):
    """Divides by the root of recent squared gradients.

    Tieleman and Hinton 2012; the centred form is from Graves 2013.
    """

    _symbols = "s = ρs + (1−ρ)g²;  θ −= ηg / (√s + ε)"
    _other_names: ClassVar = {"gamma": "rho"}
    rho: Share = 0.9
    momentum: NonNegative = 0.0
    centered: bool = False
    _default_lr = 1e-2

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        state.s = spread = average(state.s, grad**2, self.rho)
        if self.centered:
            state.m = average(state.m, grad, self.rho)
            # Under a steady gradient, rounding can take the difference below 0.
            spread = maximum(state.s - state.m**2, 0)
        direction = grad / self.root(spread)
        if self.momentum:
            state.v = direction = self.momentum * state.v + direction
        return param - lr * direction

    def _idle(self) -> Idle:
        return Idle({"s": self.rho, "m": self.rho, "v": self.momentum}, self.momentum)

    def _variations(self) -> Iterator[str]:
        yield from super()._variations()
        if self.centered:
            yield say("the root is of s − m², with m = ρm + (1−ρ)g")
        if self.momentum:
            yield say("the step is ηv instead, with v = momentum·v + g / (root + ε)")


class Adadelta(Rule):
    """RMSprop, scaled by the size of its own recent steps.

    Zeiler 2012.
    """

    _symbols = "s = ρs + (1−ρ)g²;  d = g√(u+ε) / √(s+ε);  u = ρu + (1−ρ)d²;  θ −= ηd"
    _other_names: ClassVar = {"gamma": "rho"}
    rho: Share = 0.9
    eps: NonNegative = 1e-6
    _default_lr = 1.0

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        state.s = average(state.s, grad**2, self.rho)
        delta = grad * sqrt((state.u + self.eps) / (state.s + self.eps))
        state.u = average(state.u, delta**2, self.rho)
        return param - lr * delta

    def _idle(self) -> Idle:
        return Idle({"s": self.rho, "u": self.rho})


class _Moments(Rule):
    """The base of rules that keep moving averages of the gradient and of its square."""

    beta1: Decay = 0.9
    beta2: Decay = 0.999

    def mean(self, grad: Value, state: State, t: Value) -> Value:
        """Returns the gradient's moving average, corrected for its start at 0."""
        state.m = average(state.m, grad, self.beta1)
        return state.m / (1 - self.beta1**t)

    def mean_square(self, grad: Value, state: State) -> Value:
        state.v = average(state.v, grad**2, self.beta2)
        return state.v

    def _idle(self) -> Idle | None:
        return Idle({"m": self.beta1, "v": self.beta2}, self.beta1, self.beta2**0.5)


class Adam(_Moments, _DividesByRoot):
    """Momentum and RMSprop together, corrected for the start.

    Kingma and Ba 2015.
    """

    _symbols = "m = β₁m + (1−β₁)g;  v = β₂v + (1−β₂)g²;  θ −= η m/(1−β₁ᵗ) / (√(v/(1−β₂ᵗ)) + ε)"
    amsgrad: bool = False

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        mean, squares = self.mean(grad, state, t), self.mean_square(grad, state)
        if self.amsgrad:
            state.v_max = squares = maximum(state.v_max, squares)
        return param - lr * mean / self.root(squares / (1 - self.beta2**t))

    def _idle(self) -> Idle:
        divisor = 1.0 if self.amsgrad else self.beta2**0.5
        return Idle({"m": self.beta1, "v": self.beta2}, self.beta1, divisor)

    def _variations(self) -> Iterator[str]:
        yield from super()._variations()
        if self.amsgrad:
            yield say("the root is of the largest v so far")


class AdamW(Adam):
    """Adam with weight decay kept apart from the gradient.

    Loshchilov and Hutter 2019.
    """

    _symbols = translatable("as Adam")
    weight_decay = 0.01
    decoupled = True


class AMSGrad(Adam):
    """Adam whose divisor never shrinks.

    Reddi, Kale and Kumar 2018.
    """

    _symbols = translatable("as Adam")
    amsgrad = True


class Adamax(_Moments):
    """Adam that divides by the largest recent gradient.

    Kingma and Ba 2015.
    """

    _symbols = "m = β₁m + (1−β₁)g;  u = max(β₂u, |g| + ε);  θ −= η m/(1−β₁ᵗ) / u"
    eps: NonNegative = 1e-8
    _default_lr = 2e-3

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        mean = self.mean(grad, state, t)
        state.u = maximum(self.beta2 * state.u, abs(grad) + self.eps)
        return param - lr * mean / state.u

    def _idle(self) -> Idle:
        return Idle({"m": self.beta1, "u": self.beta2}, self.beta1, self.beta2)


class NAdam(_Moments, _DividesByRoot):
    """Adam with Nesterov's look-ahead.

    Dozat 2016.
    """

    _symbols = translatable(
        "as Adam, with μₜ₊₁m/(1−μ₁…μₜ₊₁) + (1−μₜ)g/(1−μ₁…μₜ) above;  μₜ = β₁(1 − ½·0.96^(tψ))"
    )
    psi: NonNegative = 0.004
    carry: ClassVar = {"mu_product": 1.0}
    _default_lr = 2e-3

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        mu, mu_next = (self.beta1 * (1 - 0.5 * 0.96 ** (at * self.psi)) for at in (t, t + 1))
        state.mu_product = product = state.mu_product * mu
        state.m = average(state.m, grad, self.beta1)
        ahead = mu_next / (1 - product * mu_next) * state.m + (1 - mu) / (1 - product) * grad
        return param - lr * ahead / self.root(self.mean_square(grad, state) / (1 - self.beta2**t))


class RAdam(_Moments, _DividesByRoot):
    """Adam that waits until its variance can be trusted.

    Liu et al. 2020.
    """

    _symbols = translatable(
        "as Adam, times a factor for the variance of v;  θ −= η m/(1−β₁ᵗ) at first"
    )

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        mean, squares = self.mean(grad, state, t), self.mean_square(grad, state)
        correction = 1 - self.beta2**t
        limit = 2 / (1 - self.beta2) - 1
        length = limit - 2 * t * self.beta2**t / correction
        trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        return param - lr * mean * where(
            length > 5, sqrt(trust * correction) / self.root(squares), 1
        )

    def _idle(self) -> Idle | None:
        # With a shorter memory, it may go on without its divisor for long.
        return super()._idle() if self.beta2 >= 0.8 else None
