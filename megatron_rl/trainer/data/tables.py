"""CSV and TSV files. Their rows are kept in small compressed pages, since Python's objects outweigh a short row."""

import csv
import io
import marshal
import random
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import pyarrow  # type: ignore[import-untyped]

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.messages import from_text
from megatron_rl.trainer.data.quotes import StrayQuotes, is_unquoted
from megatron_rl.trainer.data.source import BadRow, Record, Source, distinct, is_used, mend

_HEADER_WITHIN = 50
_MAX_ROW_BYTES = 16 * 2**20  # less than in other formats, since the csv module holds four bytes for each character
_PAGE_BYTES = 2**13
_SAMPLE_ROWS = 200
_STRAY_QUOTE = (
    "has a quote that takes in the rows below it, or the cells beside it",
    '. Put quotes around a cell that starts with one, and write " as "" inside it. If the row is as you meant it, '
    "put quotes around all cells and the header's names.",
)
_Row = tuple[int, list[str], str]
"""The first line's number, the cells, and the row as it is written if it has quotes."""


class Table(Source):
    """The header is the row that names a prompt column, and the separator is the one that makes it do so."""

    def __init__(self, path: Path, chunks: Iterator[bytes], prompt_keys: Sequence[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_BYTES))
        self._path, head = path, next(chunks)
        self._delimiter, self._header_line = self._find_header(head.decode(errors="replace"), prompt_keys)
        self.decimal_comma = self._delimiter == ";"
        rows = self._split(next(_lines([head], self._header_line)), chain([head], chunks))
        _, header, written = next(rows)
        self._stored_names = [mend(name, "", ()).strip() for name in header]
        self._columns = {at: name for at, name in enumerate(distinct(self._stored_names)) if self._stored_names[at]}
        self._rows, self._quotes, widest = _Pages(), StrayQuotes(self._delimiter, header, written), 0
        for line, cells, written in rows:
            if cells != header and any(map(str.strip, cells)):
                self._rows.append((line, cells, written))
                widest = max(widest, len(cells))
        for at in sorted(random.Random(0).sample(range(len(self)), min(len(self), _SAMPLE_ROWS))):
            self._quotes.learn(*self._rows[at][1:])
        # A name may have several lines, but then they are not each as wide as the rows.
        widths = [text.count(self._delimiter) + 1 for text in self._delimiter.join(header).split("\n") if text]
        if len(widths) > 1 and min(widths[0], widths[-1]) >= max(widest, 2):
            raise InputError(
                f"{path}, line {self._header_line} has a quote that takes in the rows below it. Remove it."
            )

    def _find_header(self, head: str, prompt_keys: Sequence[str]) -> tuple[str, int]:
        wanted, found = {key.lower() for key in prompt_keys}, []
        for delimiter in "\t,;|" if ".tsv" in self._path.name.lower() else ",;\t|":
            reader = csv.reader(io.StringIO(head, newline=None), delimiter=delimiter, skipinitialspace=True)
            line = 1
            for cells in islice(reader, _HEADER_WITHIN):
                if any(cell.strip().lower() in wanted for cell in cells):
                    found.append((delimiter, line, cells))
                line = reader.line_num + 1
        if not found:
            raise InputError(
                f"{self._path} starts with {head.splitlines()[0].strip()!r:.100}, and has no header that names one of "
                f"{list(prompt_keys)}. Add a header, or set data.prompt_key."
            )
        # A title is one cell, and may be such a name too.
        return min(found, key=lambda header: (sum(map(bool, header[2])) == 1, header[1], -len(header[2])))[:2]

    def _split(self, header: bytes, chunks: Iterator[bytes]) -> Iterator[_Row]:
        """Yield the header and the rows."""
        mark, unquoted = self._delimiter.encode(), False
        # Unless the header has them too, a space after a separator is text, as in the completion " blue".
        spaced = mark != b"\t" and 0 < header.count(mark) == header.count(mark + b" ")
        if mark == b"\t" and b'"' not in header:
            ahead, behind = tee(map(_pack, chunks))
            unquoted = is_unquoted(_lines(map(_unpack, ahead), self._header_line), header.count(mark) + 1)
            chunks = map(_unpack, behind)
            del ahead  # or the whole file would be kept for it
        start, size = self._header_line, 0
        taken: list[str] = []

        def decoded() -> Iterator[str]:
            nonlocal size
            for line in _lines(chunks, self._header_line):
                if (size := size + len(line) + 1) > _MAX_ROW_BYTES:
                    raise InputError(
                        f"{self._path}, line {start} starts a row that is over a table's limit of "
                        f"{_MAX_ROW_BYTES >> 20} MiB. Shorten it, or close its quote."
                    )
                taken.append(line.decode(errors="surrogateescape") + "\n")  # a bad byte is left for its row to report
                yield taken[-1]

        quote = None if unquoted else '"'
        reader = csv.reader(decoded(), delimiter=self._delimiter, quotechar=quote, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                yield start, cells, "".join(taken) if quote and quote in taken[0] else ""
                start, size = start + len(taken), 0
                taken.clear()
        except csv.Error as error:
            raise InputError(
                f'{self._path}, line {start} has a quote that is not closed or not doubled ({error}). Write " as "" '
                "inside a quoted cell."
            ) from error

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int, used: Collection[str] = ()) -> Record | BadRow:
        return self._record(self._rows[index], self._columns, used)

    def scan(self, used: Collection[str]) -> Iterator[Record | BadRow]:
        columns = {at: name for at, name in self._columns.items() if is_used(name, used)}
        names = [name.lower() for name in self._stored_names]
        if twice := [names[at] for at in columns if names.count(names[at]) > 1]:
            raise InputError(f"{self._path}, line {self._header_line} has two columns named {twice[0]!r}. Rename one.")
        return (self._record(row, columns, used) for row in self._rows)

    def _record(self, row: _Row, columns: dict[int, str], used: Collection[str]) -> Record | BadRow:
        _, cells, written = row
        if any(cells[len(self._stored_names) :]):
            return BadRow("has more cells than the header", ". Put quotes around a cell that holds the separator.")
        if written and self._quotes.hides_rows(cells, written):
            return BadRow(*_STRAY_QUOTE)
        try:
            return {name: _cell(mend(cells[at], name, used)) for at, name in columns.items() if at < len(cells)}
        except BadRow as bad:
            return bad

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._rows[index][0]}"


class _Pages:
    """A list of rows, of which only the last page and the page that was last read are Python's objects."""

    def __init__(self) -> None:
        self._packed: list[tuple[bytes, int]] = []
        self._starts = [0]
        self._last: list[_Row] = []
        self._last_bytes = 0
        self._open: tuple[int, list[_Row]] = -1, []

    def append(self, row: _Row) -> None:
        self._last.append(row)
        self._last_bytes += sum(map(len, row[1])) + 8 * len(row[1])
        if self._last_bytes >= _PAGE_BYTES:
            self._packed.append(_pack(marshal.dumps(self._last)))
            self._starts.append(len(self))
            self._last, self._last_bytes = [], 0

    def __len__(self) -> int:
        return self._starts[-1] + len(self._last)

    def _page(self, at: int) -> list[_Row]:
        if at == len(self._packed):
            return self._last
        if (opened := self._open)[0] != at:
            opened = self._open = at, marshal.loads(_unpack(self._packed[at]))
        return opened[1]

    def __getitem__(self, index: int) -> _Row:
        at = bisect_right(self._starts, index) - 1
        return self._page(at)[index - self._starts[at]]

    def __iter__(self) -> Iterator[_Row]:
        return chain.from_iterable(map(self._page, range(len(self._starts))))


def _pack(raw: bytes) -> tuple[bytes, int]:
    return pyarrow.compress(raw, "zstd", memory_pool=pyarrow.system_memory_pool()).to_pybytes(), len(raw)


def _unpack(packed: tuple[bytes, int]) -> bytes:
    return pyarrow.decompress(*packed, "zstd", asbytes=True)


def _lines(chunks: Iterable[bytes], first: int) -> Iterator[bytes]:
    """Yield the lines from number `first` on, without their LF, CRLF or CR, or the byte-order mark of a joined file."""
    return (line.rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf") for line in islice(_cut(chunks), first - 1, None))


def _cut(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A line that is over the limit is the last, and is cut short."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).splitlines(keepends=True)
        yield from whole
        if len(rest) > _MAX_ROW_BYTES + 8:
            break
    yield rest


def _cell(text: str) -> Any:
    try:
        return from_text(text) if text.strip() else None
    except BadRow:
        return text  # it is raised again if the column is one that the run reads
