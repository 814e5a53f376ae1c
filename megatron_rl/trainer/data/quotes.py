"""Tell the quotes that a table's writer put around cells from those that are only text.

Two stray quotes in one column make a valid cell of the rows between them, so this goes by what the lines look like.
"""

import re
from collections.abc import Iterable, Sequence

_QUOTED = re.compile(rb'"(?:[^"]|"")*+"')
_OPENING = re.compile(rb'"(?:[^"]|"")*+')
_CONTINUING = re.compile(rb'(?:[^"]|"")*+"?')
# Where a separator belongs to the text: in brackets, in a formula, and in a number that a sentence goes on from.
_PROSE = r"[(\[{][^()\[\]{}\n]*[)\]}]|(?<!\w)\$[^$\n]*[^$\s,;|]\$(?!\d)|\d(?:,\d{3})+(?:\.\d+)?(?= \w|[.?!](?!\d))"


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


def hides_rows(written: str, cells: Sequence[str], delimiter: str, width: int, gaps: tuple[bool, bool]) -> bool:
    """Whether a row's lines would be whole rows if its quotes were text, and the quoted separators are not prose.

    Args:
        width: How many cells the header has.
        gaps: Whether any row has an empty first cell, and an empty last one, as a hidden row may then have too.
    """
    quoted = [cell for cell in cells if "\n" in cell] or (cells if len(cells) < width else [])
    if width == 1 or not any(delimiter in cell for cell in quoted):
        return False
    if len(cells) == width and written.count('"') == 2 * width + 2 * "".join(cells).count('"'):
        return False  # a writer that quotes every cell leaves no stray quote
    text = delimiter.join(cell if cell in quoted else "x" for cell in cells)
    least, most = sorted([len(cells), width])
    whole = [least <= line.count(delimiter) + 1 <= most for line in text.split("\n") if line.strip()]
    if not (whole[0] and whole[-1] and 2 * sum(whole) > len(whole)):
        return False
    mark = re.escape(delimiter)
    if delimiter == "\t":
        prose = [] if gaps[0] else [r"(?<=\n)\t+"]
    else:
        spaced = re.search(f'(?<!")"{mark} |{mark} "(?!"|{mark}|$)', written)
        prose = [_PROSE, *([] if spaced else [f'{mark}["”]? ']), *([] if gaps[1] else [f"{mark}\n"])]
    return any(delimiter in re.sub("|".join(prose), "", cell) for cell in quoted)
