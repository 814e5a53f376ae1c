"""What every format is read as: numbered records, each of which knows its place in the file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

Record = dict[str, Any]
MAX_ROW_BYTES = 64 * 2**20
TOO_LARGE = f"is over the limit of {MAX_ROW_BYTES >> 20} MiB for a row"
HALF_A_PAIR = "has half a surrogate pair, such as a cut emoji"
FORMATS = "Give JSONL, a JSON list of objects, parquet, or a table named .csv or .tsv."


class BadRow(Exception):
    """One row cannot be used. `reason` is the same for all rows with that fault, so that they can be counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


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
    def read(self, index: int) -> Record | BadRow: ...

    @abstractmethod
    def where(self, index: int) -> str: ...

    def scan(self, columns: set[str]) -> Iterator[Record | BadRow]:
        """Read every record in order. Columns other than these, given in lower case, may be left out."""
        return map(self.read, range(len(self)))
