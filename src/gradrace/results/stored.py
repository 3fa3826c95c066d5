"""Arrays and JSON with a version and a checksum, as safetensors: opening one runs no code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.results.files import replacing

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    # Ends the sentence "A <name> is ...".
    origin: str
    # The arrays that the checksum takes first. The others follow by name.
    first: tuple[str, ...] = ()

    def write(self, path: Path, description: Any, given: Mapping[str, NDArray[Any]]) -> None:
        arrays = {name: np.asarray(array, order="C") for name, array in given.items()}
        text = json.dumps(description, allow_nan=False)
        metadata = {
            "format": f"gradrace {self.name}",
            "format_version": str(self.version),
            self.name: text,
            "sha256": self._checksum(text, arrays),
        }
        with replacing(path) as draft:
            draft.write_bytes(safetensors.numpy.save(arrays, metadata))

    def read(self, path: Path, build: Callable[[Any, dict[str, NDArray[Any]]], T]) -> T:
        """`build` raises ValueError or the like where the contents do not fit together."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                self._check(path, metadata := file.metadata() or {})
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata["sha256"] != self._checksum(metadata[self.name], arrays):
                raise ValueError
            return build(json.loads(metadata[self.name]), arrays)
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}.") from None
        except (safetensors.SafetensorError, ValueError, TypeError, LookupError, RecursionError):
            raise InputError(
                f"{path} is not a gradrace {self.name}, or is cut off or damaged. A {self.name} is "
                f"{self.origin}."
            ) from None

    def _check(self, path: Path, metadata: dict[str, str]) -> None:
        if metadata.get("format") != f"gradrace {self.name}":
            raise InputError(f"{path} is a safetensors file, but not a gradrace {self.name}.")
        if (version := int(metadata["format_version"])) > self.version:
            raise InputError(
                f"{path} comes from a newer gradrace: its format is version {version}, and this "
                f"one reads up to {self.version}. Upgrade gradrace."
            )

    def _checksum(self, text: str, arrays: Mapping[str, NDArray[Any]]) -> str:
        digest = hashlib.sha256(text.encode())
        for name in (*self.first, *sorted(arrays.keys() - set(self.first))):
            digest.update(arrays[name].reshape(-1).view(np.uint8).data)
        return digest.hexdigest()
