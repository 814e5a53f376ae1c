"""Tell the quotes that a table's writer put around cells from those that are only text.

Two stray quotes in one column make a valid cell of the rows between them, so this goes by the table's other rows.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

_QUOTED = re.compile(rb'"(?:[^"]|"")*+"')
_OPENING = re.compile(rb'"(?:[^"]|"")*+')
_CONTINUING = re.compile(rb'(?:[^"]|"")*+"?')
_ENCLOSED = r"[(\[{][^()\[\]{}\n]*[)\]}]|(?<!\w)\$[^$\n]*[^$\s,;|]\$(?!\d)"  # in brackets or a formula
_THOUSANDS = r"[$€£]\d{1,3}(?:,\d{3})+\b|\d,000\b|\d,\d{3}(?=[ /]\w|[.?!](?!\d))"
_NUMBER = re.compile(r"[-+\u2212$€£]*[\d.][\d.,/:% -]*")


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
    """Learns from a sample of a table's rows what a hidden row would look like. `written` is a row's text."""

    def __init__(self, delimiter: str, header: Sequence[str], written: str) -> None:
        self._mark, self._width, self._quotes_all = delimiter, len(header), written.count('"') >= 2 * len(header)
        self._prose = [r"(?m:^)\t+"] if delimiter == "\t" else [rf"[{delimiter}](?m:$)", _THOUSANDS]
        self._seen = [Counter[tuple[int, int]]() for _ in header]
        self._real = Counter[int]()  # by column, the cells that have bare separators and are not rows

    def learn(self, cells: Sequence[str], written: str) -> None:
        row = self._mark.join(re.sub(f"[{self._mark}\n]", "x", cell) for cell in cells)
        self._prose = [rule for rule in self._prose if not re.search(rule, row)]  # its own separators are no prose
        self._real.update(at for at, rows in self._readings(cells, written) if not rows)
        for seen, cell in zip(self._seen, cells, strict=False):
            seen[_kind(cell)] += 1

    def hides_rows(self, cells: Sequence[str], written: str) -> bool:
        """Whether a cell's lines would be rows like the others if its quotes were text."""
        if self._quotes_all and written.count('"') == 2 * (self._width + "".join(cells).count('"')):
            return False  # such a writer leaves no stray quote
        readings = self._readings(cells, written)
        return any(rows and (len(cells) != self._width or self._fit(rows, cells, at)) for at, rows in readings)

    def _readings(self, cells: Sequence[str], written: str) -> Iterator[tuple[int, list[list[str]]]]:
        """Yield the column of each cell whose separators are not all prose, and its lines if they are whole rows."""
        mark, prose = self._mark, [_ENCLOSED, *self._prose]
        if mark != "\t" and not re.search(f'(?<!")"[{mark}] |[{mark}] "(?!["{mark}]|$)', written):
            prose.append(rf'[{mark}]["”]?[^\S\n]')  # the row's own have no space after them
        for at, cell in enumerate(cells):
            if ("\n" in cell or len(cells) < self._width) and mark in (bare := re.sub("|".join(prose), "x", cell)):
                yield at, self._rows(cells, at, cell) or self._rows(cells, at, bare)

    def _rows(self, cells: Sequence[str], at: int, text: str) -> list[list[str]]:
        mark, (least, most) = self._mark, sorted([len(cells), self._width])
        lines = [line.split(mark) for line in (mark * at + text + mark * (len(cells) - at - 1)).split("\n") if line]
        rows = [line for line in lines if least <= len(line) <= most > 1]
        return rows if 2 * len(rows) > len(lines) and rows[0] is lines[0] and rows[-1] is lines[-1] else []

    def _fit(self, rows: list[list[str]], cells: Sequence[str], at: int) -> bool:
        """Whether the rows' other cells are like their columns. A person may write the cell itself in any way."""
        others, odd = [(n, seen) for n, seen in enumerate(self._seen) if n != at], 0
        if self._real[at] >= 3 and all(2 * len(seen) > seen.total() for _, seen in others):
            return False  # anything fits in free text, and such a column has some cells that look like rows by chance
        for n, seen in others:
            own, hidden = _kind(cells[n]), [_kind(row[n]) for row in (rows[1:] if n < at else rows[:-1])]
            if seen.total() >= 10 * len(seen) > 10 and seen[own] > 1:  # a few words
                odd += sum(kind not in seen for kind in hidden)
            elif seen.total() >= 2 * len(sizes := {size for size, _ in [*seen, own]}) + 2:
                odd += sum(all(abs(size - other) > 1 for other in sizes) for size, _ in hidden)
        return 2 * odd <= (len(rows) - 1) * len(others)


def _kind(cell: str) -> tuple[int, int]:
    """Return the order of a text's length, which tells a label from a sentence, and its hash. All numbers are alike."""
    return (-2, 0) if _NUMBER.fullmatch(cell := cell.strip()) else (len(cell).bit_length(), hash(cell))
