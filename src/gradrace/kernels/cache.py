"""Object code kept on disk between processes."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

from gradrace.kernels.machine import identity

_MOST_FILES = 2000
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("GRADRACE_CACHE_DIR") or platformdirs.user_cache_dir("gradrace"))


@cache
def _compiler_digest() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + identity().encode()).digest()


def name_for(description: str) -> str:
    """Returns the name that a kernel is stored under.

    Its description holds its programs, so an edit to a rule or its helper changes the name.
    """
    return "k" + hashlib.sha256(_compiler_digest() + description.encode()).hexdigest()[:40]


def fetch(name: str, compile_code: Callable[[], bytes]) -> bytes:
    """Returns the stored code, or else fresh code, which is stored if the folder allows it."""
    path = folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(code).digest():
            return code
    code = compile_code()
    with contextlib.suppress(OSError):
        _store(path, hashlib.sha256(code).digest() + code)
    return code


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A rename is atomic, so another process sees the whole file or none of it.
    draft = path.with_stem(uuid.uuid4().hex)
    draft.write_bytes(content)
    draft.replace(path)
    kernels = list(path.parent.glob("*.kernel"))
    if len(kernels) > _MOST_FILES:
        for old in sorted(kernels, key=os.path.getmtime)[: _MOST_FILES // 2]:
            old.unlink(missing_ok=True)
