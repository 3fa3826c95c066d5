"""The scores of a linear model, a network or a blend, as nodes of the graph."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.export.arithmetic import compute, translate
from gradrace.export.elementary import clipped
from gradrace.export.features import Category, Features
from gradrace.export.graph import Graph, Tensor
from gradrace.kernels.activations import ACTIVATIONS
from gradrace.kernels.embedding import VALUES
from gradrace.models.blend import Blend, Ensemble
from gradrace.models.predictor import Predictor
from gradrace.rows.bins import Bins
from gradrace.tracing.functions import maximum, minimum, where
from gradrace.tracing.value import Value


class _Positions(NamedTuple):
    """Where the cells fall in an embedding's tables."""

    # Their shapes are (rows, columns) and (rows, columns, 1).
    entries: Tensor
    fractions: Tensor


def predictor_scores(graph: Graph, model: Predictor, features: Features) -> Tensor:
    """Returns the scores of a linear model or a plain network, as (rows, outputs)."""
    terms: list[Tensor] = [
        graph.node("Gather", _level_scores(model, category), category.levels)
        for category in features.categories
    ]
    if (numbers := features.numbers) is not None:
        places = features.places
        if model.limits is not None:
            numbers = compute(graph, clipped, numbers, *model.limits[:, places])
        centred = graph.node("Sub", numbers, _doubles(model.centres[places]))
        terms.append(graph.node("Gemm", centred, _doubles(model.slopes[:, places].T)))
    scores = _total(graph, [*terms, _doubles(model.offsets)])
    return _through_layers(graph, scores, model.layers, "relu")


def blend_scores(graph: Graph, model: Blend, features: Features) -> Tensor:
    """Returns the scores of a blend, as (rows, outputs)."""
    positions = _positions(graph, model.bins, features)
    parts = [_ensemble_scores(graph, each, model.bins, positions) for each in model.ensembles]
    parts.append(predictor_scores(graph, model.linear, features))
    pairs = zip(parts, model.weights.tolist(), strict=True)
    weighted = [graph.node("Mul", scores, weight) for scores, weight in pairs if weight]
    return _total(graph, [*weighted, _doubles(model.biases)])


def _level_scores(model: Predictor, category: Category) -> Array:
    """Returns what each level adds to the scores, and last what an unseen one adds."""
    places = category.places
    low, high = (-np.inf, np.inf) if model.limits is None else model.limits[:, places]
    absent, present, unseen = (
        (np.clip(value, low, high) - model.centres[places])[:, None] * model.slopes[:, places].T
        for value in (0.0, 1.0, category.fills)
    )
    return _doubles(np.vstack([absent.sum(axis=0) + (present - absent), unseen.sum(axis=0)]))


def _through_layers(
    graph: Graph, scores: Tensor, layers: Sequence[Array], activation: str
) -> Tensor:
    """Returns the scores after some dense layers, each of which follows an activation."""
    program = ACTIVATIONS[activation].only(["value"])
    for layer in layers:
        scores = _dense(graph, translate(graph, program, {"x": scores})["value"], layer)
    return scores


def _dense(graph: Graph, inputs: Tensor, layer: Array) -> Tensor:
    # With MatMul, onnxruntime would take in a neighbouring factor in single precision.
    return graph.node("Gemm", inputs, _doubles(layer[:-1]), _doubles(layer[-1]))


def _ensemble_scores(graph: Graph, ensemble: Ensemble, bins: Bins, positions: _Positions) -> Tensor:
    shapes, scores = ensemble.shapes(bins), []
    ends = np.cumsum([rows * columns for rows, columns in shapes])
    for member in ensemble.members:
        tables, first, *others = map(np.reshape, np.split(member, ends[:-1]), shapes)
        hidden = _dense(graph, _embedded(graph, tables, positions), first)
        scores.append(_through_layers(graph, hidden, others, ensemble.activation))
    mean = compute(
        graph, lambda total: total / len(scores) + ensemble.offset, _total(graph, scores)
    )
    return graph.node("Exp", mean) if ensemble.exponential else mean


def _embedded(graph: Graph, tables: Array, positions: _Positions) -> Tensor:
    """Returns the values that the columns become, side by side."""
    starts, rises = (
        graph.node("Gather", _doubles(half), positions.entries)
        for half in (tables[:, :VALUES], tables[:, VALUES:])
    )
    values = graph.node("Add", starts, graph.node("Mul", positions.fractions, rises))
    return graph.node("Flatten", values)


def _positions(graph: Graph, bins: Bins, features: Features) -> _Positions:
    """Returns what `Bins.positions` does, with the entries counted through all tables."""
    columns: list[int] = []
    entries, fractions = [], []
    if bins.numbers and features.numbers is not None:
        block_places = {place: at for at, place in enumerate(features.places.tolist())}
        used = [block_places[place] for place in bins.features[bins.codes == 0].tolist()]
        entry, fraction = _bins_of_numbers(graph, bins, graph.columns(features.numbers, used))
        columns += bins.columns[bins.codes == 0].tolist()
        entries.append(entry)
        fractions.append(fraction)
    for category in features.categories:
        if not (own := np.isin(bins.features, category.places)).any():
            continue
        columns.append(int(bins.columns[own][0]))
        by_level = np.full((len(category.places) + 1, 1), bins.firsts[columns[-1]], np.int64)
        by_level[bins.features[own] - category.places[0], 0] += bins.codes[own]
        entries.append(graph.node("Gather", by_level, category.levels))
        fractions.append(graph.node("Gather", np.zeros(by_level.shape), category.levels))
    entry, fraction = (
        graph.columns(graph.side_by_side(parts), np.argsort(columns))
        for parts in (entries, fractions)
    )
    return _Positions(entry, graph.node("Unsqueeze", fraction, np.array([2], np.int64)))


def _bins_of_numbers(graph: Graph, bins: Bins, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each number's entry and its fraction. All columns are bisected together."""
    columns = bins.columns[bins.codes == 0]
    entries: Tensor = _doubles(bins.firsts[columns])
    lasts = _doubles(bins.firsts[columns] + bins.knot_counts[columns] - 1)
    knots, widths = map(graph.constant, _knots_and_widths(bins))

    def at(table: Tensor, entries: Tensor) -> Tensor:
        return graph.node("Gather", table, graph.cast(entries, np.int64))

    for power in reversed(range(int(bins.knot_counts.max()).bit_length())):
        probes = compute(graph, _advanced, entries, 2.0**power, lasts)
        is_reached = graph.node("LessOrEqual", at(knots, probes), values)
        entries = graph.node("Where", is_reached, probes, entries)
    fractions = compute(graph, _fraction, values, at(knots, entries), at(widths, entries))
    is_blank = graph.node("Equal", values, bins.blanks[columns])
    entries = graph.node("Where", is_blank, lasts + 1, entries)
    return graph.cast(entries, np.int64), graph.node("Where", is_blank, 0.0, fractions)


def _knots_and_widths(bins: Bins) -> tuple[Array, Array]:
    """Returns where each entry's bin begins, and how wide it is. A column's last has no end."""
    knots, widths = np.zeros(bins.firsts[-1]), np.full(bins.firsts[-1], np.inf)
    for column, own, _ in bins.numbers:
        first = bins.firsts[column]
        knots[first : first + len(own)] = own
        widths[first : first + len(own) - 1] = np.diff(own)
    return knots, widths


def _advanced(entry: Value, step: Value, last: Value) -> Value:
    return minimum(entry + step, last)


def _fraction(value: Value, knot: Value, width: Value) -> Value:
    return where(width == np.inf, 0, maximum(value - knot, 0) / width)


def _total(graph: Graph, terms: Sequence[Tensor]) -> Tensor:
    return reduce(partial(graph.node, "Add"), terms)


def _doubles(values: Array) -> Array:
    return np.asarray(values, np.float64)
