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

from gradrace.base.errors import InputError, cause_of
from gradrace.base.files import replacing

T = TypeVar("T")
Arrays = dict[str, NDArray[Any]]
# The arrays of one piece of work in a checkpoint.
Entry = Mapping[str, NDArray[Any]]

# The JSON is an array of bytes, since safetensors limits its header to 100 MB.
_DESCRIPTION = "description"
# NumPy lacks some of the types that a file can name, and then raises AttributeError.
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, RecursionError


@dataclass(frozen=True)
class Format:
    """One kind of stored file, with all its versions."""

    name: str
    # The errors for a file at {path} that is damaged, and for another program's safetensors.
    damaged: str
    foreign: str
    # From version 1 up, each turns a description and its arrays into the next version's, in place.
    migrations: tuple[Callable[[Any, Arrays], None], ...]
    # Up to this version the JSON lay in the header, and the checksum took only the arrays' bytes.
    last_in_header: int
    # The arrays that that checksum took first. The others followed by name.
    first: tuple[str, ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def write(self, path: Path, description: Any, given: Mapping[str, NDArray[Any]]) -> None:
        """Writes a description, which is any JSON value, and arrays by their names."""
        arrays = {name: np.asarray(array, order="C") for name, array in given.items()}
        text = json.dumps(description, allow_nan=False, ensure_ascii=False)
        arrays[_DESCRIPTION] = np.frombuffer(text.encode("utf-8", "surrogatepass"), np.uint8)
        metadata = {
            "format": f"gradrace {self.name}",
            "format_version": str(self.version),
            "sha256": self._checksum(self.version, arrays),
        }
        with replacing(path) as draft:
            draft.write_bytes(safetensors.numpy.save(arrays, metadata))

    def read(self, path: Path, build: Callable[[Any, Arrays], T]) -> T:
        """Returns what `build` makes of the file's contents, migrated to the latest version.

        `build` and the migrations raise ValueError or the like where the contents do not fit.
        """
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                version = self._version(path, metadata)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if version > self.last_in_header:
                checksum = self._checksum(version, arrays)
                text = arrays.pop(_DESCRIPTION).tobytes()
            else:
                text = metadata[self.name].encode()
                checksum = _digest(text, arrays, self.first)
            if metadata["sha256"] != checksum:
                raise ValueError
            description = json.loads(text)
            for migrate in self.migrations[version - 1 :]:
                migrate(description, arrays)
            return build(description, arrays)
        except InputError:
            raise
        except OSError as error:
            raise InputError(
                "cannot read {path}: {cause}.", path=path, cause=cause_of(error)
            ) from None
        except (safetensors.SafetensorError, *_DAMAGE):
            raise InputError(self.damaged, path=path) from None

    def _version(self, path: Path, metadata: dict[str, str]) -> int:
        if metadata.get("format") != f"gradrace {self.name}":
            raise InputError(self.foreign, path=path)
        if (version := int(metadata["format_version"])) > self.version:
            raise InputError(
                "{path} comes from a newer gradrace: its format is version {version}, and this "
                "one reads up to {latest}. Upgrade gradrace.",
                path=path,
                version=version,
                latest=self.version,
            )
        if version < 1:
            raise ValueError
        return version

    def _checksum(self, version: int, arrays: Arrays) -> str:
        layout = sorted((name, array.dtype.str, array.shape) for name, array in arrays.items())
        return _digest(json.dumps([self.name, version, layout]).encode(), arrays)


def _digest(head: bytes, arrays: Arrays, first: tuple[str, ...] = ()) -> str:
    digest = hashlib.sha256(head)
    for name in (*first, *sorted(arrays.keys() - set(first))):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def within(entry: Entry, prefix: str) -> Arrays:
    """Returns the arrays whose names begin with the prefix, under the rest of their names."""
    return {
        name.removeprefix(prefix): array for name, array in entry.items() if name.startswith(prefix)
    }
