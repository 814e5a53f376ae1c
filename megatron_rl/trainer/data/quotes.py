"""Tell the quotes that a table's writer put around cells from those that are only text.

Two stray quotes in one column make a valid cell of the rows between them, so this goes by what the lines look like.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

_QUOTED = re.compile(rb'"(?:[^"]|"")*+"')
_OPENING = re.compile(rb'"(?:[^"]|"")*+')
_CONTINUING = re.compile(rb'(?:[^"]|"")*+"?')
# Where a separator belongs to the text: in brackets, in a formula, and in a number that a sentence goes on from.
_PROSE = r"[(\[{][^()\[\]{}\n]*[)\]}]|(?<!\w)\$[^$\n]*[^$\s,;|]\$(?!\d)|\d(?:,\d{3})+(?:\.\d+)?(?=[ /]\w|[.?!](?!\d))"
_ENOUGH_CELLS = 10


def is_unquoted(lines: Iterable[bytes], width: int) -> bool:
    """Whether each line of a TSV file is a row, with quotes that no writer of quoted cells would have put there."""
    bare = opened = False
    for line in lines:
        if line.count(b"\t") != width - 1 and line.strip():
            return False
        for cell in line.split(b"\t") if b'"' in line else ():
            if b'"' not in cell:
                continue
            quoted = _QUOTED.fullmatch(cell)
            if (opened and _CONTINUING.fullmatch(cell)) or (quoted and b'"' in cell[1:-1]):
                return False
            opened, bare = bool(_OPENING.fullmatch(cell)), bare or not quoted
    return bare


class StrayQuotes:
    """Learns from all of a table's rows what a hidden row would look like. `written` is a row's text in the file."""

    def __init__(self, delimiter: str, header: Sequence[str], written: str) -> None:
        self._delimiter, self._width = delimiter, len(header)
        self._quotes_all = written.count('"') >= 2 * len(header)
        self._first_gap = self._last_gap = False
        self._real_cells = Counter[int]()  # of several lines, by column

    def learn(self, cells: Sequence[str], written: str) -> None:
        self._first_gap, self._last_gap = self._first_gap or not cells[0], self._last_gap or not cells[-1]
        for at, cell in enumerate(cells if written else ()):
            if "\n" in cell and self._real_cells[at] < _ENOUGH_CELLS and not self._lines(cells, at, cell):
                self._real_cells[at] += 1

    def hides_rows(self, cells: Sequence[str], written: str) -> bool:
        """Whether a cell's lines would be whole rows if its quotes were text, and its separators are not all prose."""
        if self._quotes_all and written.count('"') == 2 * (self._width + "".join(cells).count('"')):
            return False  # such a writer leaves no stray quote
        for at, cell in enumerate(cells):
            if self._delimiter not in cell or ("\n" not in cell and len(cells) >= self._width):
                continue
            bare = re.sub(self._prose(written), "x", cell)
            if self._delimiter in bare and (lines := self._lines(cells, at, cell) or self._lines(cells, at, bare)):
                # Where many cells have several lines, a few are sure to look like rows by chance.
                numbered = any(all(map(str.isdigit, column)) for column in zip(*lines, strict=False))
                if self._real_cells[at] < _ENOUGH_CELLS or numbered or self._delimiter == "\t":
                    return True
        return False

    def _lines(self, cells: Sequence[str], at: int, text: str) -> list[list[str]]:
        """Return the rows that there would be with `text` unquoted in place of one cell, if they are whole."""
        others = ["1" if cell.isdigit() else "x" for cell in cells]
        joined = self._delimiter.join([*others[:at], text, *others[at + 1 :]])
        lines = [line.split(self._delimiter) for line in joined.split("\n") if line]
        least, most = sorted([len(cells), self._width])
        whole = [least <= len(line) <= most for line in lines]
        return lines if most > 1 and 2 * sum(whole) > len(whole) and whole[0] and whole[-1] else []

    def _prose(self, written: str) -> str:
        """Return a pattern for the separators that belong to a cell's text."""
        if self._delimiter == "\t":
            return "(?!)" if self._first_gap else r"(?<=\n)\t+"
        mark, patterns = re.escape(self._delimiter), [_PROSE]
        if not re.search(f'(?<!")"{mark} |{mark} "(?!"|{mark}|$)', written):  # the row's own have no space after them
            patterns.append(rf'{mark}["”]?[^\S\n]')
        return "|".join(patterns if self._last_gap else [*patterns, rf"{mark}(?=\n)"])
