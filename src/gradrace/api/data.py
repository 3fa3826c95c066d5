"""Data and its options into a problem."""

import os
from pathlib import Path
from typing import Any

from gradrace.api.options import DataOptions, FileOptions
from gradrace.problems.arrays import as_targets
from gradrace.problems.linear import LinearProblem
from gradrace.problems.supervised import Examples, ModelOptions, linear_problem
from gradrace.rules.settings import Range, to_number


def read_examples(path: Path, options: FileOptions, notes: list[str]) -> Examples:
    from gradrace.tables.dataset import read_dataset
    from gradrace.tables.options import ReadOptions

    drop: Any = () if options.drop is None else options.drop
    dataset = read_dataset(
        path.expanduser(),
        options.target,
        drop.split(",") if isinstance(drop, str) else [drop] if isinstance(drop, int) else drop,
        ReadOptions(options.encoding, options.delimiter, options.decimal, options.header),
    )
    notes.extend(dataset.notes)
    targets = as_targets(dataset.target, len(dataset.features))
    return Examples(dataset.features, targets, dataset.columns, dataset.target_name)


def data_problem(
    examples: Examples, file: FileOptions, options: DataOptions, seed: int, notes: list[str]
) -> LinearProblem:
    l2 = None if options.l2 is None else to_number("--l2", options.l2)
    Range(0).check("--l2", l2 or 0.0)
    task, loss = (name and str(name).lower() for name in (options.task, options.loss))
    validation = _validation(options.validation, file, notes)
    scale = options.scale is None
    return linear_problem(examples, ModelOptions(task, loss, l2, scale, validation, seed))


def _validation(given: Any, file: FileOptions, notes: list[str]) -> float | Examples:
    if isinstance(given, tuple | list) and len(given) == 2:
        return Examples.from_arrays(*given)
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not _is_number(given)):
        own_notes: list[str] = []
        examples = read_examples(Path(given), file, own_notes)
        notes.extend(f"In the validation file: {note}" for note in own_notes if note not in notes)
        return examples
    share = to_number("--validation", given or 0.0)
    Range(0, 1, high_allowed=False).check("--validation", share)
    return share


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
