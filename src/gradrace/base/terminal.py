"""Plain text for an 80-column terminal, in which a Chinese character is two columns wide."""

import re
from collections.abc import Collection, Sequence

from rich.cells import cell_len, chop_cells

WIDTH = 80
_GAP = "  "


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c.isspace() else "?" for c in text)


def wrapped(text: str, indent: str = "  ", width: int = WIDTH) -> list[str]:
    """Breaks at spaces, but not within `x = 1`."""
    lines, line = [], ""
    for word in re.split(r"(?<! =) (?!= )", text):
        for piece in chop_cells(word, width - len(indent)):
            if line and cell_len(f"{line} {piece}") > width:
                lines.append(line)
                line = indent + piece
            else:
                line = f"{line} {piece}" if line else piece
    return [printable(each) for each in (*lines, line)]


def columns(
    rows: Sequence[Sequence[str]], right: Collection[int], flexible: int
) -> list[list[str]]:
    """The lines of each row. Text too wide for the `flexible` column gets a line of its own."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = WIDTH - (sum(widths) - widths[flexible]) - len(_GAP) * (len(widths) - 1)
    fitting = [width for row in rows if (width := cell_len(row[flexible])) <= room]
    widths[flexible] = max(fitting, default=0)

    def padded(place: int, text: str) -> str:
        padding = " " * (widths[place] - cell_len(text))
        return padding + text if place in right else text + padding

    def lines(row: Sequence[str]) -> list[str]:
        cells, above = [padded(place, text) for place, text in enumerate(row)], []
        if cell_len(row[flexible]) > room:
            lead = "".join(cell + _GAP for cell in cells[:flexible])
            first, *rest = chop_cells(row[flexible], WIDTH - len(lead))
            above = [lead + first, *(" " * len(lead) + more for more in rest)]
            cells[: flexible + 1] = [" " * width for width in widths[: flexible + 1]]
        return [printable(line) for line in (*above, _GAP.join(cells).rstrip())]

    return list(map(lines, rows))
