"""The two kinds of array: NumPy's, and SciPy's sparse ones."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


def is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr")
