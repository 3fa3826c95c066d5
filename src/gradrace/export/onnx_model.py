"""Writes a model as an ONNX file. This module loads without the onnx package."""

from importlib.util import find_spec
from pathlib import Path

from gradrace.base.errors import InputError
from gradrace.base.files import replacing
from gradrace.tables.schema import Schema


def require_onnx() -> None:
    """Raises InputError unless the extra is installed. It is quick, since it imports nothing."""
    if find_spec("onnx") is None:
        raise InputError('Exporting needs the onnx package. Run: pip install "gradrace[onnx]"')


def write_onnx(path: Path, numbers: object, schema: Schema) -> None:
    """Writes a model's numbers, behind the reading of its columns, as one ONNX graph.

    It raises InputError for a model that cannot be exported, and then leaves `path` as it was.
    """
    require_onnx()
    from gradrace.export.predictions import as_onnx

    contents = as_onnx(numbers, schema).SerializeToString()
    with replacing(Path(path)) as draft:
        draft.write_bytes(contents)
