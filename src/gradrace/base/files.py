"""Writes files so that a failure loses nothing, and no input is harmed."""

import fnmatch
import glob
import os
import platform
import re
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gradrace.base.errors import InputError, cause_of

FILE_ENDING = re.compile(
    r"[^.]\.[A-Za-z][A-Za-z0-9]+$|[^\d.]\.[A-Za-z]$|^(\.{0,2}|~)/|^[A-Za-z]:\\"
)
# In a formula, a star stands between two operands.
_NO_OPERATOR = re.compile(r"\?|(^|[/\\=_-])\*|\*($|/|\.[A-Za-z])")
_FOLDER = re.compile(r"([^*?[/\\]{3,})[/\\]")
# Python's glob recurses once for each folder in the pattern.
_DEEPEST_GLOB = 100
_OPEN_FILES = Path("/proc/self/fd")


def is_glob(text: str) -> bool:
    """Returns whether the text is a glob. A formula such as x*y/z**2 has the same signs."""
    if not set(text) & set("*?[") or text.count("/") + text.count("\\") > _DEEPEST_GLOB:
        return False
    if FILE_ENDING.search(text) or _NO_OPERATOR.search(text):
        return True
    return bool((folder := _FOLDER.match(text)) and os.path.isdir(folder[1]))  # noqa: PTH112


def check_output(path: Path, inputs: Iterable[object] = ()) -> None:
    """Refuses a path that cannot or must not be written, before any work is done in vain."""
    if path.is_dir():
        raise InputError("cannot write {path}: it is a folder.", path=path)
    if not path.parent.is_dir():
        raise InputError(
            "cannot write {path}: there is no folder {folder}.", path=path, folder=path.parent
        )
    for name in _names(inputs) if path.exists() else ():
        if _matches(name, path) or any(_same(path, file) for file in _files(name)):
            raise InputError(
                "{path} is an input, and would be overwritten. Name another file.", path=path
            )


def output_path(name: str | os.PathLike[str], inputs: Sequence[object]) -> Path:
    """Returns the path of a file to write, if it is no input and would not become one."""
    path = Path(name).expanduser()
    check_output(path, inputs)
    if would_be_read(path, inputs):
        raise InputError("{name} would be read as data next time. Put it elsewhere.", name=name)
    return path


def would_be_read(path: Path, inputs: Iterable[object]) -> bool:
    """Returns whether a new file would lie in a folder or a glob among the inputs."""
    # A link is read where it lies, and written where it leads.
    places = {path.absolute().parent.resolve() / path.name, path.resolve()}
    return any(_takes_in(name, place) for name in _names(inputs) for place in places)


def _names(inputs: Iterable[object]) -> Iterator[str]:
    """Yields the names of those inputs that are files, folders or globs."""
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            name = os.fspath(given)
            name = name if os.path.exists(name) else name.strip()  # noqa: PTH110
            yield "/dev/stdin" if given == "-" else os.path.expanduser(name)  # noqa: PTH111


def _found(name: str) -> list[str]:
    """Returns the paths that a name or a glob stands for."""
    if os.path.exists(name):  # noqa: PTH110
        return [name]
    return glob.glob(name, recursive=True) if is_glob(name) else []  # noqa: PTH207


def _files(name: str) -> Iterator[str | Path]:
    """Yields those paths, and all the files that are read from the folders among them."""
    for found in _found(name):
        yield found
        for folder, inner, files in os.walk(found, followlinks=True):
            inner[:] = filter(_is_read, inner)
            yield from (Path(folder, file) for file in files)


def _takes_in(name: str, path: Path) -> bool:
    """Returns whether reading the named folder or glob would include this path."""
    around = []
    for folder in path.parents:
        around.append(folder)
        if not _is_read(folder.name):
            break
    named = filter(os.path.isdir, _found(name))
    return _matches(name, path) or any(_same(folder, found) for found in named for folder in around)


def _matches(name: str, path: Path) -> bool:
    """Returns whether the name, as a glob, would find the file."""
    folders, last = os.path.split(name)
    if not fnmatch.fnmatch(path.name, last):
        return False
    parents = glob.glob(folders, recursive=True) if is_glob(name) else [folders]  # noqa: PTH207
    # `**` may stand for no folder at all, which glob leaves out at the start.
    here = ["."] if set(Path(folders).parts) <= {"**"} else []
    return any(_same(path.parent, parent) for parent in parents + here)


def _is_read(folder: str) -> bool:
    return not folder.startswith((".", "_"))


def _same(path: Path, other: str | Path) -> bool:
    with suppress(OSError):
        return path.samefile(other)
    return False


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to open and write, which takes the file's place only once it is whole."""
    check_output(path)
    if path.exists() and not path.is_file():
        yield path
        return
    target = path.resolve()
    remove_drafts(target)
    named = target.with_name(f".{owned_name()}.part")
    try:
        with _draft(named, target.stat().st_mode & 0o777 if target.exists() else 0o666) as draft:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        named.replace(target)
    except OSError as error:
        raise InputError(
            "cannot write {path}: {cause}.", path=path, cause=cause_of(error)
        ) from None
    finally:
        with suppress(OSError):
            named.unlink()


def remove_drafts(target: Path) -> None:
    """Removes the drafts that killed processes left in this file's folder."""
    remove_leftovers(target.parent, ".gradrace-*-*-*.part")
    # As version 0.3.0 named them.
    remove_leftovers(target.parent, f".{glob.escape(target.name[:40])}.{'[0-9a-f]' * 32}.part")


@contextmanager
def _draft(named: Path, mode: int) -> Iterator[Path]:
    """Yields a new file that has this name in the end.

    Where the system allows, it has no name until then, so a killed process leaves nothing.
    """
    with ExitStack() as stack:
        try:
            stack.callback(os.close, files := os.open(_OPEN_FILES, os.O_RDONLY))
            stack.callback(os.close, file := os.open(named.parent, os.O_TMPFILE | os.O_RDWR, mode))
        except (OSError, AttributeError):
            file = None
        if file is None:
            named.touch(mode)
            yield named
        else:
            yield _OPEN_FILES / str(file)
            os.link(str(file), named, src_dir_fd=files)


_OWNER = re.compile(r"gradrace-(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,10})-")
# Another machine's processes cannot be seen, so its files go by their age.
_STALE_SECONDS = 7 * 24 * 3600


def owned_name() -> str:
    """Returns a new name for a temporary file, which tells the process that owns it."""
    return f"gradrace-{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Removes the files of this pattern whose owners have ended."""
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):
                if _is_left_over(path):
                    path.unlink()


def _is_left_over(path: Path) -> bool:
    import psutil

    # Version 0.3.0 named no owner.
    if not (owner := _OWNER.search(path.name)):
        return True
    if owner["machine"] == _machine():
        return not psutil.pid_exists(int(owner["process"]))
    return time.time() - path.stat().st_mtime > _STALE_SECONDS


def _machine() -> str:
    """Returns a mark for this host. Containers that count their processes apart differ in it."""
    counting = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(os.fsencode(platform.node() + counting)):08x}"
