"""Operations on whole tensors: reductions, and the matrix functions for `update_matrix`."""

from collections.abc import Callable
from typing import Any, Literal

from gradrace.base.errors import InputError
from gradrace.tracing.functions import sqrt
from gradrace.tracing.value import Operand, Value, as_number, lift

Over = Literal["tensor", "run"]

REDUCTIONS = frozenset(f"{over}_{op}" for over in ("tensor", "run") for op in ("total", "largest"))
MATRIX_OPS = frozenset(
    {"matmul", "transpose", "reshape", "gram", "along", "column_sums", "reordered"}
    | {"eigenvectors", "orthonormal", "rough"}
)


def _reduced(op: str, x: Operand, over: Over) -> Value:
    if over not in ("tensor", "run"):
        raise InputError('over must be "tensor" or "run", not {over!r}.', over=over)
    return Value(f"{over}_{op}", (as_number(x),))


def total(x: Operand, over: Over = "tensor") -> Value:
    """Returns the sum over a tensor's parameters, or over all of the run's."""
    return _reduced("total", x, over)


def largest(x: Operand, over: Over = "tensor") -> Value:
    """Returns the largest absolute value in a tensor, or in the whole run."""
    return _reduced("largest", x, over)


def norm(x: Value, over: Over = "tensor") -> Value:
    """Returns the Euclidean norm of a tensor, or of the whole run."""
    return sqrt(total(x * x, over))


def is_run_wide(name: str) -> bool:
    """Returns whether a reduction, or the input that holds its result, covers the whole run."""
    return name.startswith("run_")


def is_largest(name: str) -> bool:
    """Returns whether a reduction, or the input that holds its result, is a maximum."""
    return "_largest" in name


def gram(x: Value, axis: int = 0) -> Value:
    """Returns the Gram matrix of the slices along an axis. For rows that is `x @ x.T`."""
    return Value("gram", (x, lift(axis)))


def along(x: Value, matrix: Value, axis: int) -> Value:
    """Multiplies one axis by a matrix. For the last axis that is `x @ matrix`."""
    return Value("along", (x, matrix, lift(axis)))


def column_sums(x: Value) -> Value:
    """Returns the sum of each column of a matrix."""
    return Value("column_sums", (x,))


def reordered(x: Value, keys: Value, axis: int) -> Value:
    """Returns `x` with its slices along an axis sorted by their keys, largest first."""
    return Value("reordered", (x, keys, lift(axis)))


def eigenvectors(x: Value) -> Value:
    """Returns a symmetric matrix's eigenvectors as columns, largest eigenvalue first."""
    return Value("eigenvectors", (x,))


def orthonormal(x: Value) -> Value:
    """Returns the Q of a QR decomposition."""
    return Value("orthonormal", (x,))


def rough(x: Value) -> Value:
    """Allows bfloat16 from here on, on devices where that is faster."""
    return Value("rough", (x,))


def _axes(x: Any) -> int:
    """Returns an array's number of axes, or 0 for a plain number."""
    return getattr(x, "ndim", 0)


class Batched:
    """Runs those operations on NumPy's or PyTorch's arrays, whose first axis is a batch.

    A plain number applies to the whole batch, and an array of one axis has a number for each
    member. `like` has the shape of the batch's parameters.
    """

    def __init__(self, library: Any, element_wise: Callable[..., Any], like: Any) -> None:
        self.library, self._element_wise, self._like = library, element_wise, like

    def __call__(self, op: str, *args: Any) -> Any:
        if op in MATRIX_OPS:
            return getattr(self, op)(*args)
        if op in REDUCTIONS:
            return self._reduce(op, *args)
        # An array with one number for each member must broadcast along the first axis.
        axes = max(map(_axes, args))
        aligned = (arg.reshape(-1, *[1] * (axes - 1)) if _axes(arg) == 1 else arg for arg in args)
        return self._element_wise(op, *aligned)

    def _reduce(self, op: str, x: Any) -> Any:
        if _axes(x) < 2:
            # A number stands for a whole tensor of it, so `total(1)` counts the elements.
            x = self("add", x, self.library.zeros_like(self._like))
        flat = x.reshape(len(x), -1)
        return self.library.amax(abs(flat), 1) if is_largest(op) else flat.sum(1)

    def matmul(self, a: Any, b: Any) -> Any:
        # State that has not been assigned yet is still a number.
        is_matrix = min(_axes(a), _axes(b)) > 1
        return a @ b if is_matrix else self("multiply", a, b)

    def transpose(self, x: Any) -> Any:
        return x.mT if _axes(x) > 2 else x

    def reshape(self, x: Any, *shape: float) -> Any:
        return x.reshape(len(x), *map(int, shape))

    def gram(self, x: Any, axis: float) -> Any:
        rows = self.library.moveaxis(x, int(axis) + 1, 1)
        rows = rows.reshape(*rows.shape[:2], -1)
        return rows @ rows.mT

    def along(self, x: Any, matrix: Any, axis: float) -> Any:
        if min(_axes(x), _axes(matrix)) < 2:
            return self("multiply", x, matrix)
        if x.ndim == 3:
            return x @ matrix if axis else matrix.mT @ x
        # The axes are rotated and not swapped, so multiplying each in turn needs no copy.
        places = list(range(1, x.ndim))
        turned = self.library.moveaxis(x, places[int(axis) :] + places[: int(axis)], places)
        product = turned.reshape(*turned.shape[:2], -1).mT @ matrix
        product = product.reshape(len(x), *turned.shape[2:], -1)
        return self.library.moveaxis(
            product, places, places[int(axis) + 1 :] + places[: int(axis) + 1]
        )

    def column_sums(self, x: Any) -> Any:
        return x.sum(1)

    def reordered(self, x: Any, keys: Any, axis: float) -> Any:
        shape = [len(x)] + [-1 if at == axis else 1 for at in range(x.ndim - 1)]
        take = getattr(self.library, "take_along_dim", None) or self.library.take_along_axis
        return take(x, (-keys).argsort(1).reshape(shape), int(axis) + 1)

    def eigenvectors(self, x: Any) -> Any:
        # On rows of zeros, as a dead input gives, LAPACK's float32 routine may return NaN.
        shift = 1e-30 * self.library.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return self.library.flip(self.library.linalg.eigh(self._finite(x) + shift)[1], (-1,))

    def orthonormal(self, x: Any) -> Any:
        return self.library.linalg.qr(self._finite(x))[0]

    def rough(self, x: Any) -> Any:
        return x

    def _finite(self, x: Any) -> Any:
        """Zeroes NaN and infinity, so that one diverged run cannot fail its whole batch."""
        return self.library.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0)
