"""A file's bytes as blocks of whole lines."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from gradrace.base.errors import InputError
from gradrace.facts.fact import Fact
from gradrace.facts.reading import GuessedEncoding

BLOCK_CHARACTERS = 2_000_000
MOST_LINE_CHARACTERS = 4_000_000
MOST_CHARACTERS = 10**13
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
_ENCODING_SAMPLE_BYTES = 1_000_000

# The error for each other kind of file, by its first bytes.
_OTHER_FORMATS = {
    b"\x93NUMPY": "{path} is a NumPy array file, not delimited text. Save it as CSV.",
    b"%PDF-": "{path} is a PDF document, not delimited text. Save it as CSV.",
    b"\xfd7zXZ": "{path} is an xz archive, not delimited text. Save it as CSV.",
    b"BZh91AY": "{path} is a bzip2 archive, not delimited text. Save it as CSV.",
}


@dataclass(frozen=True)
class Block:
    """Whole lines of text, each of which ends in a line feed."""

    text: str
    first_line: int


class TextReader:
    """Hands out a text in order, counting its lines."""

    def __init__(self, stream: io.TextIOWrapper, file: io.BufferedReader) -> None:
        self._stream, self.encoding = stream, stream.encoding
        self._file = file
        self._next_line = 1
        self._characters = 0

    def share_read(self) -> float:
        return self._file.tell() / os.fstat(self._file.fileno()).st_size

    def skip_to(self, line: int) -> None:
        while self._next_line < line and self._rest_of_line(""):
            self._next_line += 1

    def read_block(self, extra_lines: int = 0) -> Block | None:
        """Returns the next block, which ends outside any quoted cell, or None at the end."""
        text = self._stream.read(BLOCK_CHARACTERS)
        for _ in range(1 + extra_lines):
            text += self._rest_of_line(text)
        if text.count('"') % 2:
            text += self._rest_of_quoted_cell()
        if not text:
            return None
        self._characters += len(text)
        if self._characters > MOST_CHARACTERS:
            raise InputError(
                "The file holds more than {limit:,} characters, the limit.", limit=MOST_CHARACTERS
            )
        block = Block(text if text.endswith("\n") else text + "\n", self._next_line)
        self._next_line += block.text.count("\n")
        return block

    def _rest_of_line(self, before: str) -> str:
        room = MOST_LINE_CHARACTERS - (len(before) - before.rfind("\n") - 1)
        rest = self._stream.readline(room + 1)
        if len(rest) > room and not rest.endswith("\n"):
            line = self._next_line + before.count("\n")
            raise InputError(
                "Line {line} is longer than the limit of {limit:,} characters. A table has one "
                "row on each line.",
                line=line,
                limit=MOST_LINE_CHARACTERS,
            )
        return rest

    def _rest_of_quoted_cell(self) -> str:
        # Bounded, because an odd quotation mark may be an inch sign that nothing closes.
        lines: list[str] = []
        length = 0
        while length < MOST_LINE_CHARACTERS and (line := self._rest_of_line("")):
            lines.append(line)
            length += len(line)
            if line.count('"') % 2:
                break
        return "".join(lines)


@contextmanager
def open_text(
    path: Path, encoding: str | None, likely: str | None, notes: list[Fact]
) -> Iterator[TextReader]:
    """Opens plain or gzipped text. Failures while it is read become InputError too."""
    guess = None
    try:
        with path.open("rb") as file:
            source = decompressed(file)
            sample = source.read(_ENCODING_SAMPLE_BYTES)
            source.seek(0)
            for signature, message in _OTHER_FORMATS.items():
                if sample.startswith(signature):
                    raise InputError(message, path=path)
            if encoding is None:
                encoding = _guess_encoding(path, sample, likely)
                if encoding != "utf-8":
                    guess = GuessedEncoding(encoding=encoding)
                    notes.append(guess)
            with _decoded(source, encoding) as stream:
                yield TextReader(stream, file)
    except InputError as error:
        if guess is None:
            raise
        raise InputError("{error}\n{guess}", error=error, guess=guess) from None
    except GZIP_ERRORS:
        raise damaged_gzip(path) from None
    except UnicodeError:
        raise InputError(
            "{path} is not {encoding} text throughout. Name its encoding with --encoding, such as "
            "cp1252 or gbk.",
            path=path,
            encoding=encoding,
        ) from None


def decompressed(file: io.BufferedReader) -> gzip.GzipFile | io.BufferedReader:
    """Returns a reader of the file's contents, which is the file itself unless it is gzipped."""
    return gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def damaged_gzip(path: Path) -> InputError:
    return InputError("{path} is a cut-off or damaged gzip file. Get a new copy.", path=path)


def _guess_encoding(path: Path, sample: bytes, likely: str | None) -> str:
    """Returns the encoding of a file that begins with `sample`. `likely` is that of training."""
    line_end = max(sample.rfind(b"\n"), sample.rfind(b"\r"))
    if len(sample) == _ENCODING_SAMPLE_BYTES and line_end > 0:
        # An even cut at a line end splits no character, in UTF-16 either.
        sample = sample[: line_end + line_end % 2]
    # The library would take UTF-8 that mixes accents with Chinese for something tidier.
    if b"\0" not in sample and sample.decode(errors="ignore").encode() == sample:
        return "utf-8"
    others = [likely] if likely and not likely.lower().startswith("utf") else ["gb18030", "cp1252"]
    candidates = ["utf_8", "utf_16", *(["utf_16_le", "utf_16_be"] if b"\0" in sample else others)]
    # A table of numbers has few letters to judge by. Offered every encoding, the library takes
    # short Chinese headers for Korean.
    match = charset_normalizer.from_bytes(sample, cp_isolation=["ascii", *candidates]).best()
    if match is None:
        raise InputError(
            "{path} does not look like text. Save it as CSV, or name its --encoding if it is text.",
            path=path,
        )
    return "utf-8" if match.encoding == "ascii" else match.encoding.replace("_", "-")


def _decoded(source: gzip.GzipFile | io.BufferedReader, encoding: str) -> io.TextIOWrapper:
    try:
        return io.TextIOWrapper(source, encoding)
    except (LookupError, ValueError):
        raise InputError(
            "--encoding {encoding!r} is not a known encoding. Try utf-8, cp1252 or gbk.",
            encoding=encoding,
        ) from None
