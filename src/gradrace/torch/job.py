"""One step's work on tensors that are alike, as every back end receives it."""

from dataclasses import dataclass

from torch import Tensor

from gradrace.tracing.program import Program


@dataclass(frozen=True)
class Job:
    element: Program
    coefficients: dict[str, float]
    # Each column holds one tensor for each parameter. The parameters and gradients come first.
    names: tuple[str, ...]
    columns: list[list[Tensor]]

    @property
    def kernel_key(self) -> tuple[Program, str, tuple[str, ...], tuple[str, ...]]:
        precision = str(self.columns[0][0].dtype).removeprefix("torch.")
        return self.element, precision, self.names, tuple(self.coefficients)

    def table(self) -> list[list[int]]:
        """The lengths, and then the addresses for each name."""
        addresses = [list(map(Tensor.data_ptr, column)) for column in self.columns]
        return [list(map(Tensor.numel, self.columns[0])), *addresses]
