"""A network's size, as far as it decides the cost of a step and the rate that suits it."""

from collections.abc import Sequence
from typing import NamedTuple

from gradrace.rules.modern import SOAP

Shapes = Sequence[tuple[int, int]]

# A forward and a backward pass together cost about so many forward passes.
PASSES_PER_STEP = 3
# Beside its products, a step takes as long as so many multiplications: to fetch its batch and call
# the optimizer, for each operation of the model, for each number that those give, and for each
# parameter.
_PER_STEP, _PER_OPERATION, _PER_NUMBER, _PER_PARAMETER = 5e6, 1e6, 30, 25


class ModelSize(NamedTuple):
    """What one forward pass does, and what trains. It is counted, so no clock can change it."""

    multiplications: float
    operations: int
    # The numbers in the results of those operations.
    numbers: int
    parameters: int
    hidden_shapes: Shapes
    # The typical side of its hidden matrices, with any that are frozen.
    width: int

    def step_effort(self, optimizer: str) -> float:
        """Returns the work in one training step with the optimizer of this name."""
        passes = PASSES_PER_STEP * self.multiplications
        passes += _PER_OPERATION * self.operations + _PER_NUMBER * self.numbers
        update = _PER_PARAMETER * self.parameters
        return _PER_STEP + passes + update + matrix_efforts(self.hidden_shapes).get(optimizer, 0)


def matrix_efforts(shapes: Shapes) -> dict[str, float]:
    """Returns the multiplications in one step of Muon and of SOAP, on matrices of these shapes."""
    muon = soap = 0.0
    for short, long in map(sorted, shapes):
        # Five rounds of three products.
        muon += 5 * short * short * (2 * long + short)
        for side in (short, long):
            if side <= SOAP.longest:
                # Five products, and now and then a QR decomposition.
                soap += 5 * short * long * side + side**3 / 2
    return {"muon": muon, "soap": soap}
