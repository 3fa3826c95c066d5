"""The recipes that `--model best` trains, and how long each trains on a table of a given size.

No one recipe suits all tables. A noisy table wants a short run with much dropout, and a clean one a
long run of a deeper network. The list is fixed, so that no held-out row has a say in what is tried.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from gradrace.problems.embedded import Design
from gradrace.racing.entrants import Entrant
from gradrace.rules.modern import Muon

# The recipes' lengths and batches hold up to so many rows.
_USUAL_ROWS = 12_000
_USUAL_BATCH, _SMALLEST_BATCH, _FEWEST_BATCHES = 256, 8, 4
# Beyond that, batches grow and epochs fall with this power of the rows. Each row then tells less
# that is new, and the steps still become more.
_GROWTH = 0.4
# A wide table gets at least this share of the steps.
_SHORTEST = 0.2
# A further pass through the recipes trains at most so many times as long, and so many as wide.
_MOST_LONGER, _MOST_WIDER = 16, 4


@dataclass(frozen=True)
class Recipe:
    """A network's design, and how Muon trains it."""

    name: str
    design: Design
    rate: float
    weight_decay: float
    epochs: float
    fewest_steps: int
    # Whether it models the logarithm of an amount, so that the columns' effects multiply.
    multiplies: bool = False

    def entrant(self, rows: int) -> Entrant:
        """Returns the optimizer with its rate and its batch size, for members of so many rows."""
        rule = Muon(
            schedule="linear:warmup=0.05",
            momentum=0.9,
            ns_steps=4,
            beta2=0.95,
            weight_decay=self.weight_decay,
            decay_biases=False,
        )
        return Entrant(self.name, rule, (_batch_size(rows),), (self.rate,))

    def steps(self, rows: int, inputs: int) -> int:
        """Returns a member's steps. With more inputs than rows, it soon knows those by heart."""
        epochs, share = self.epochs / _excess(rows), min(max(rows / inputs, _SHORTEST), 1)
        return math.ceil(share * max(self.fewest_steps, epochs * rows / _batch_size(rows)))

    def effort(self, rows: int, inputs: int) -> float:
        """Returns the rough cost of a member, in multiplications of its forward passes."""
        widths = inputs, *self.design.hidden
        weights = sum(a * b for a, b in zip(widths, self.design.hidden, strict=False))
        # Orthogonalising a matrix costs about as much as three more rows for each of its units.
        return (
            self.steps(rows, inputs) * weights * (_batch_size(rows) + 3.0 * min(self.design.hidden))
        )

    def enlarged(self, turn: int) -> Recipe:
        """Returns the recipe for a further pass through the list: longer, or else wider."""
        longer = min(2 ** ((turn + 1) // 2), _MOST_LONGER)
        wider = min(2 ** (turn // 2), _MOST_WIDER)
        design = replace(self.design, hidden=tuple(units * wider for units in self.design.hidden))
        return replace(
            self,
            name=f"{self.name} {turn + 1}",
            design=design,
            rate=self.rate / math.sqrt(math.sqrt(longer * wider)),
            epochs=self.epochs * longer,
            fewest_steps=self.fewest_steps * longer,
        )


USUAL_RECIPES = (
    Recipe("plain", Design((64, 64), "smooth", 0.08, 1.0), 0.04, 0.2, 20, 300, multiplies=True),
    Recipe("gentle", Design((64,), "smooth", 0.3, 0.2), 0.02, 0.5, 5, 100, multiplies=True),
    Recipe("deep", Design((48, 48, 48), "relu", 0.0, 0.8), 0.04, 0.1, 24, 400),
    Recipe("wide", Design((128,), "smooth", 0.3, 0.5), 0.03, 0.3, 10, 200, multiplies=True),
    Recipe("correction", Design((32, 32), "relu", 0.05, 0.6, True), 0.04, 0.2, 15, 200),
)


def all_recipes() -> Iterator[Recipe]:
    """Yields the usual recipes, and then ever larger ones without end."""
    yield from USUAL_RECIPES
    for turn in count(1):
        yield from (recipe.enlarged(turn) for recipe in USUAL_RECIPES)


def _excess(rows: int) -> float:
    return float(max(rows / _USUAL_ROWS, 1) ** _GROWTH)


def _batch_size(rows: int) -> int:
    usual = 16 * round(_USUAL_BATCH * _excess(rows) / 16)
    return min(usual, max(rows // _FEWEST_BATCHES, _SMALLEST_BATCH))
