"""Finding the columns that a user names."""

from gradrace.base.errors import InputError, suggest
from gradrace.tables.formats.table import Table
from gradrace.tables.names import name_key, quoted, tidy_name


class Columns:
    """Finds a column by its name, then by its name loosely typed, then by its position."""

    def __init__(self, table: Table) -> None:
        header = table.header or [""] * table.width
        self.names = [tidy_name(name) or str(at + 1) for at, name in enumerate(header)]
        self._has_header = table.header is not None
        self._by_key: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            self._by_key.setdefault(name_key(name), []).append(at)

    def named(self, name: str) -> list[int]:
        loose = self._by_key.get(name_key(name), [])
        return [at for at in loose if self.names[at] == name] or loose

    def position(self, column: str | int, option: str) -> int:
        typed = tidy_name(str(column))
        matches = self.named(typed)
        if len(matches) == 1:
            return matches[0]
        if matches:
            positions = " or ".join(str(at + 1) for at in matches[:10])
            raise InputError(
                f"{option} {quoted(typed)} fits several columns. Give a position: {positions}."
            )
        count = len(self.names)
        if typed.isdecimal() and len(typed) < 12 and 1 <= int(typed) <= count:
            return int(typed) - 1
        if typed.lstrip("-").isdecimal():
            cure = f"Positions run from 1 to {count}."
        elif self._has_header:
            cure = suggest(typed, self.names)
        else:
            cure = f"The file has no header: give a position from 1 to {count}, or set --header."
        raise InputError(f"{option}: there is no column {quoted(typed)}. {cure}")
