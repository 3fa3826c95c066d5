"""One step's work on tensors that are alike, as every back end receives it."""

from dataclasses import dataclass

from torch import Tensor

from gradrace.tracing.program import Program


@dataclass(frozen=True)
class Job:
    element: Program
    coefficients: dict[str, float]
    # Each row holds one tensor for each name, the parameter and its gradient first.
    names: tuple[str, ...]
    rows: list[list[Tensor]]

    @property
    def kernel_key(self) -> tuple[Program, str, tuple[str, ...], tuple[str, ...]]:
        precision = str(self.rows[0][0].dtype).removeprefix("torch.")
        return self.element, precision, self.names, tuple(self.coefficients)

    def table(self) -> list[list[int]]:
        """By column: the lengths, and then the addresses for each name."""
        columns = list(zip(*self.rows, strict=True))
        addresses = [list(map(Tensor.data_ptr, column)) for column in columns]
        return [list(map(Tensor.numel, columns[0])), *addresses]
