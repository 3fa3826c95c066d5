"""Holds a model file to what its name promises."""

from collections.abc import Sequence
from pathlib import Path

from gradrace.base.errors import InputError
from gradrace.export.onnx_model import require_onnx
from gradrace.tables.columns.encoding import ColumnEncoding


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def check_onnx_path(path: Path) -> None:
    """Refuses a name that does not promise ONNX."""
    if not is_onnx(path):
        raise InputError("a model is exported as ONNX, so {path} must end in .onnx.", path=path)


def check_before_fit(path: Path) -> None:
    """Refuses a file that no model could be saved as."""
    if is_onnx(path):
        require_onnx()


def refuse_text(columns: Sequence[ColumnEncoding]) -> None:
    """Refuses to train for an ONNX file, if a column would keep the model from being exported."""
    for name in (column.name for column in columns if column.kind == "text"):
        raise InputError(
            "Column {name:quoted} holds free text, which cannot be exported to ONNX. Leave it out "
            "with --drop, or save a .model file.",
            name=name,
        )
