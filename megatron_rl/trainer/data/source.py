"""What every format is read as: numbered records, each of which knows its place in the file.

A damaged value makes a bad row only in a column that the run uses. Elsewhere it gets a stand-in, which can be pickled
and printed.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

Record = dict[str, Any]
MAX_ROW_BYTES = 64 * 2**20
TOO_LARGE = f"is over the limit of {MAX_ROW_BYTES >> 20} MiB for a row"
HALF_A_PAIR = "has half a surrogate pair, such as a cut emoji"
FORMATS = "Give JSONL, a JSON list of objects, parquet, or a table named .csv or .tsv."
_SURROGATE = re.compile("[\ud800-\udfff]")
# "surrogateescape" gives U+DC80 to U+DCFF for bad bytes, and ED A0 to ED BF start a surrogate written as UTF-8.
_HALF = re.compile("[\ud800-\udc7f\udd00-\udfff]|\udced[\udca0-\udcbf]")


class BadRow(Exception):
    """One row cannot be used. `reason` is the same for all rows with that fault, so that they can be counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


class Unpadded(dict[str, Any]):
    """An object whose nulls were written by the user, although its source pads other objects."""


class Source(ABC):
    name: str
    """The file or the data set, for messages."""
    digest: str
    """A hash of the contents."""
    decimal_comma = False
    """Whether the file is of a kind in which a comma may be the decimal mark."""
    pads_objects = False
    """Whether the format gives each nested object the keys of all the others, with nulls."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, used: Collection[str] = ()) -> Record | BadRow:
        """`used` has the keys that the run reads, in lower case. Their dots reach into objects."""

    @abstractmethod
    def where(self, index: int) -> str: ...

    def scan(self, used: Collection[str]) -> Iterator[Record | BadRow]:
        """Read every record in order. Columns that are not used may be left out."""
        return (self.read(index, used) for index in range(len(self)))


def is_used(path: str, used: Collection[str]) -> bool:
    """Whether the value at a dotted path is one that the run reads, is part of one, or holds one."""
    path = path.strip().lower() + "."
    return any(path.startswith(key + ".") or key.startswith(path) for key in used)


def mend(text: str, path: str, used: Collection[str]) -> str:
    """Put U+FFFD for half a pair, and for a bad byte that was decoded with "surrogateescape".

    Raises:
        BadRow: If there is one, and the run reads that text.
    """
    if text.isascii() or not _SURROGATE.search(text):
        return text
    if not is_used(path, used):
        return _SURROGATE.sub("\ufffd", text)
    if _HALF.search(text):
        raise BadRow(HALF_A_PAIR, f", in {path!r}.")
    raise BadRow("is not UTF-8", f" in {path!r}. Save the file as UTF-8.")


def distinct(names: Sequence[str]) -> list[str]:
    """Number the later columns of one name as pandas does: `note`, `note.1`."""
    taken: dict[str, None] = {}
    for name in names:
        free, count = name, 0
        while free in taken or (count and free in names):
            free = f"{name}.{(count := count + 1)}"
        taken[free] = None
    return list(taken)
