"""Writing a file so that a failure loses nothing."""

import glob
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gradrace.results.errors import InputError


def check_output(path: Path, inputs: Iterable[object] = ()) -> None:
    """Called before the work, so that none is done in vain."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}.")
    for given in inputs:
        if isinstance(given, str | os.PathLike) and path.exists():
            source = "/dev/stdin" if given == "-" else os.path.expanduser(given)  # noqa: PTH111
            if any(path.samefile(own) for own in _files(source)):
                raise InputError(
                    f"{path} is an input, and would be overwritten. Name another file."
                )


def would_be_read(path: Path, inputs: Iterable[object]) -> bool:
    """Whether a file that is yet to be written would lie in a folder or a glob among the inputs."""
    named = [
        Path(own).expanduser().resolve() for own in inputs if isinstance(own, str | os.PathLike)
    ]
    own = path.resolve()
    return any(own.parent == given or own.match(str(given)) for given in named)


def _files(source: str) -> list[str]:
    """Those that a name, a folder or a glob stands for."""
    found = [source, *glob.glob(source, recursive=True), *glob.glob(f"{glob.escape(source)}/*")]  # noqa: PTH207
    return list(filter(os.path.exists, found))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the file's place only once it is whole."""
    check_output(path)
    if path.exists() and not path.is_file():
        yield path
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex}.part")
    try:
        draft.touch(target.stat().st_mode & 0o777 if target.exists() else 0o666)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}.") from None
    finally:
        draft.unlink(missing_ok=True)
