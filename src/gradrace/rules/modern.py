"""Rules that look beyond one parameter: at sums over a tensor or the run, or at whole matrices."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar

from gradrace.base.checks import Range
from gradrace.base.messages import say, translatable
from gradrace.facts import rules as facts
from gradrace.rules.adaptive import Adam, _DividesByRoot, _Moments
from gradrace.rules.classic import average
from gradrace.rules.settings import Count, Decay, NonNegative, Positive
from gradrace.rules.step import State
from gradrace.tracing import tensors
from gradrace.tracing.functions import maximum, minimum, sqrt, where
from gradrace.tracing.tensors import along, gram, norm, reordered, total
from gradrace.tracing.value import Operand, Value

Shape = tuple[int, ...]


class _Decoupled(_Moments, _DividesByRoot):
    """The base of rules that apply decoupled weight decay within their own step."""

    decoupled = True
    _decays_itself = True

    def with_decay(self, step: Value, param: Value) -> Value:
        return step + self.weight_decay * param if self.decoupled and self.weight_decay else step

    def _idle(self) -> None:
        return None

    def _variations(self) -> Iterator[str]:
        yield from super()._variations()
        if self.decoupled and self.weight_decay and "λθ" not in self._symbols:
            yield say("λθ is added to the direction of the step")


class Muon(Adam):
    """Orthogonalises the momentum of hidden matrices. AdamW takes the rest.

    Jordan et al. 2024. The default scaling, from Liu et al. 2025, lets both share a rate.
    """

    _symbols = translatable(
        "m = μm + (1−μ)g;  θ −= 0.2η √max(rows, columns) · orthogonalised(μm + (1−μ)g)"
    )
    _without_matrix = facts.NoMatrixSoAdamW
    momentum: Decay = 0.95
    nesterov: bool = True
    ns_steps: Count = 5
    ns_a, ns_b, ns_c, ns_eps = 3.4445, -4.7750, 2.0315, 1e-7
    scaling: str = "match_rms_adamw"
    choices: ClassVar = {"scaling": ("match_rms_adamw", "original")}
    decoupled = True

    def takes_matrix(self, shape: Shape, hidden: bool) -> bool:
        return hidden and len(shape) > 1

    def update_matrix(
        self, param: Value, grad: Value, state: State, lr: Value, t: Value, shape: Shape
    ) -> Value:
        state.momentum = average(state.momentum, grad, self.momentum)
        x = average(state.momentum, grad, self.momentum) if self.nesterov else state.momentum
        rows, columns = shape[0], math.prod(shape[1:])
        x = tensors.rough(x.reshape(rows, columns) / maximum(norm(x), self.ns_eps))
        # Newton-Schulz rounds take every singular value near 1, by way of the smaller side.
        for _ in range(int(self.ns_steps)):
            square = gram(x, axis := int(rows > columns))
            x = self.ns_a * x + along(x, self.ns_b * square + self.ns_c * gram(square), axis)
        sizes = {"original": max(rows / columns, 1), "match_rms_adamw": 0.04 * max(rows, columns)}
        return param - lr * math.sqrt(sizes[self.scaling]) * x.reshape(*shape)


class SOAP(_Decoupled):
    """Adam in the eigenbases of each matrix's gradients. Its first step only looks.

    Vyas et al. 2024.
    """

    _symbols = translatable(
        "θ −= η L Adam(LᵀgR) Rᵀ, with L and R the eigenvectors of the mean ggᵀ and gᵀg"
    )
    _without_matrix = facts.NoMatrixSoAdam
    _default_lr = 3e-3
    beta1 = beta2 = 0.95
    # For the averages of the gradient's products, where 0 stands for beta2.
    shampoo_beta: Decay = 0.0
    frequency: Count = 10
    # A longer axis keeps its own basis.
    longest: Count = 2048
    correct_bias = True
    normalize = precondition_1d = False

    def takes_matrix(self, shape: Shape, hidden: bool) -> bool:
        return len(shape) > 1 - self.precondition_1d and min(shape) <= self.longest

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        return self.update_matrix(param, grad, state, lr, t, ())

    def update_matrix(
        self, param: Value, grad: Value, state: State, lr: Value, t: Value, shape: Shape
    ) -> Value:
        bases = {at: state[f"basis{at}"] for at, size in enumerate(shape) if size <= self.longest}
        rotated, first, due = (
            _rotated(grad, bases),
            t == 1,
            (t > 1) & ((t - 1) % self.frequency == 0),
        )
        m = where(first, 0, average(state.m, rotated, self.beta1))
        v = where(first, 0, average(state.v, rotated**2, self.beta2))
        step = _rotated(m / self.root(v), back := {at: basis.T for at, basis in bases.items()})
        if self.normalize:
            step = step / (norm(step) / sqrt(total(1)) + self.eps)
        size = (
            sqrt(1 - self.beta2 ** (t - 1)) / (1 - self.beta1 ** (t - 1))
            if self.correct_bias
            else 1
        )
        for at, basis in bases.items():
            products = average(state[f"gram{at}"], gram(grad, at), self.shampoo_beta or self.beta2)
            # One power step and a QR follow the eigenvectors, and v follows their order.
            sizes = tensors.column_sums(basis * (power := products @ basis))
            later = where(due, tensors.orthonormal(reordered(power, sizes, 1)), basis)
            state[f"gram{at}"] = products
            state[f"basis{at}"] = bases[at] = where(first, tensors.eigenvectors(products), later)
            v = where(due, reordered(v, sizes, at), v)
        state.m, state.v = where(due, _rotated(_rotated(m, back), bases), m), v
        moved, decays = param - lr * size * step, self.decoupled and self.weight_decay
        return where(first, param, moved * (1 - lr * self.weight_decay) if decays else moved)


def _rotated(x: Value, bases: Mapping[int, Value]) -> Value:
    for axis, basis in bases.items():
        x = along(x, basis, axis)
    return x


class Prodigy(_Decoupled):
    """Adam times its own estimate of the distance to the solution. Its rate stays near 1.

    Mishchenko and Defazio 2024.
    """

    _symbols = translatable("Adam on dg at the rate ηd;  d = max(d, Σηd²⟨g, θ₀ − θ⟩ / ‖Σηd²g‖₁)")
    _default_lr, _sizes_itself = 1.0, True
    # For the two sums behind d, where 0 stands for the root of beta2.
    beta3: Decay = 0.0
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    growth_rate: Positive = 1e30
    correct_bias = safeguard_warmup = False
    carry: ClassVar = {"d": 0.0, "d_max": 0.0, "d_numerator": 0.0}

    def initial(self) -> Mapping[str, float]:
        return {"d": self.d0, "d_max": self.d0}

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        # At a rate of 0 it learns nothing.
        d, decays = state.d, (self.beta1, self.beta2, self.beta3 or sqrt(self.beta2))
        beta1, beta2, beta3 = (where(lr > 0, decay, 1) for decay in decays)
        rate = d * lr * (sqrt(1 - self.beta2**t) / (1 - self.beta1**t) if self.correct_bias else 1)
        state.start = where(t == 1, param, state.start)
        state.m = beta1 * state.m + (1 - beta1) * d * grad
        state.v = beta2 * state.v + (1 - beta2) * d * d * grad**2
        weight = where(lr > 0, d, 0) if self.safeguard_warmup else rate
        state.s = beta3 * state.s + d / self.d0 * weight * grad
        progress = total(d / self.d0 * rate * grad * (state.start - param), "run")
        state.d_numerator = beta3 * state.d_numerator + progress
        spread = total(abs(state.s), "run")
        estimate = where(spread > 0, self.d_coef * state.d_numerator / spread, 0)
        state.d_max = maximum(state.d_max, estimate)
        # The first rise is not held back. The margin allows for d's rounding in float32.
        state.d = where(
            d <= self.d0 * 1.000001, state.d_max, minimum(state.d_max, d * self.growth_rate)
        )
        step = (state.m if self.beta1 else state.d * grad) / (sqrt(state.v) + state.d * self.eps)
        return param - rate * self.with_decay(step, param)


class ScheduleFree(_Decoupled):
    """AdamW without a schedule: the model is a running average of its steps.

    Defazio et al. 2024. The parameter tracked lies between that average and the latest step.
    """

    name: ClassVar[str] = "schedule-free"  # type: ignore[misc]
    _symbols = translatable("z −= ηg / (√v̂ + ε);  x averages z;  g is taken at β₁x + (1−β₁)z")
    _default_lr = 2.5e-3
    beta1: Annotated[float, Range(1e-3, 1.0, high_allowed=False)] = 0.9
    warmup_steps: NonNegative = 0
    # A step's weight in the average is t to this power, times the highest rate so far to the next.
    r: NonNegative = 0.0
    lr_power: NonNegative = 2.0
    carry: ClassVar = {"lr_max": 0.0, "weight_sum": 0.0}

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        lr = lr * minimum(t / self.warmup_steps, 1) if self.warmup_steps else lr
        state.lr_max = maximum(state.lr_max, lr)
        squared = state.lr_max**2 if self.lr_power == 2 else state.lr_max**self.lr_power
        state.weight_sum += (weight := t**self.r * squared)
        share = where(state.weight_sum > 0, weight / state.weight_sum, 0)
        step = grad / self.root(self.mean_square(grad, state) / (1 - self.beta2**t))
        step = lr * self.with_decay(step, param)
        moved = param + share * state.lead - (1 - self.beta1 * (1 - share)) * step
        # How far z is ahead of the parameter.
        state.lead = (1 - share) * (state.lead - self.beta1 * step)
        return moved

    def position(self, param: Value, state: State, lr: Value) -> Operand:
        return param + (1 - 1 / self.beta1) * state.lead


class LAMB(_Decoupled):
    """Adam's step, scaled in each tensor to a share of that tensor's size.

    You et al. 2020.
    """

    _symbols = "u = m̂ / (√v̂ + ε) + λθ;  θ −= η ‖θ‖/‖u‖ u"
    eps = 1e-6

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        mean, squares = self.mean(grad, state, t), self.mean_square(grad, state)
        step = mean / self.root(squares / (1 - self.beta2**t))
        step = self.with_decay(step, param)
        size, length = norm(param), norm(step)
        return param - lr * where((size > 0) & (length > 0), size / length, 1) * step
