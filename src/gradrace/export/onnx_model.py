"""Writes a model as an ONNX file. This module loads without the onnx package."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from gradrace.base.errors import InputError
from gradrace.base.files import replacing
from gradrace.base.messages import Plural
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.schema import Schema


def is_onnx(path: Path) -> bool:
    """Returns whether a file's name promises ONNX."""
    return path.suffix.lower() == ".onnx"


def require_onnx() -> None:
    """Raises InputError unless the extra is installed. It is quick, since it imports nothing."""
    if find_spec("onnx") is None:
        raise InputError('Exporting needs the onnx package. Run: pip install "gradrace[onnx]"')


def refuse_text(columns: Sequence[ColumnEncoding]) -> None:
    """Raises InputError if a column holds free text, which keeps a model from being exported."""
    if names := [each.name for each in columns if each.kind == "text"]:
        raise InputError(
            Plural(
                "names",
                "Column {names:quoted} holds free text, which cannot be exported to ONNX. "
                "Fit the model without it, with --drop.",
                "Columns {names:quoted} hold free text, which cannot be exported to ONNX. "
                "Fit the model without them, with --drop.",
            ),
            names=names,
        )


def write_onnx(path: Path, numbers: object, schema: Schema) -> None:
    """Writes a model's numbers, behind the reading of its columns, as one ONNX graph.

    It raises InputError for a model that cannot be exported, and then leaves `path` as it was.
    """
    require_onnx()
    refuse_text(schema.columns)
    from gradrace.export.predictions import as_onnx

    contents = as_onnx(numbers, schema).SerializeToString()
    with replacing(path) as draft:
        draft.write_bytes(contents)
