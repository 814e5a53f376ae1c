"""CSV and TSV files."""

import csv
import io
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.messages import from_text
from megatron_rl.trainer.data.source import FORMATS, BadRow, Record, Source

_HEADER_WITHIN = 50
_MAX_ROW_BYTES = 16 * 2**20  # less than in other formats, since the csv module holds four bytes for each character


class Table(Source):
    """The header is the row that names a prompt column, and the separator is the one that makes it do so."""

    def __init__(self, path: Path, chunks: Iterator[bytes], prompt_keys: Sequence[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_BYTES))
        self._path, head = path, next(chunks)
        self._delimiter, header_line, header = self._find_header(head.decode(errors="replace"), prompt_keys)
        self._names, self.decimal_comma = [name.strip() for name in header], self._delimiter == ";"
        counts = Counter(name.lower() for name in self._names if name)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise InputError(f"{path}, line {header_line} has two columns named {repeated[0]!r}. Rename one.")
        self._rows: list[tuple[str, ...]] = []
        self._lines = array("q")
        for line, cells in self._split(chain([head], chunks)):
            if line > header_line and cells != header and any(map(str.strip, cells)):
                self._rows.append(tuple(cells))
                self._lines.append(line)

    def _find_header(self, head: str, prompt_keys: Sequence[str]) -> tuple[str, int, list[str]]:
        wanted, found = {key.lower() for key in prompt_keys}, []
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(head, newline=None), delimiter=delimiter, skipinitialspace=True)
            for cells in islice(reader, _HEADER_WITHIN):
                if any(cell.strip().lower() in wanted for cell in cells):
                    found.append((delimiter, reader.line_num - sum(cell.count("\n") for cell in cells), cells))
        if not found:
            raise InputError(
                f"{self._path} starts with {head.splitlines()[0].strip()!r:.100}, and has no header that names one of "
                f"{list(prompt_keys)}. Add a header, or set data.prompt_key."
            )
        # A title is one cell, and may be such a name too.
        return min(found, key=lambda header: (sum(map(bool, header[2])) == 1, header[1], -len(header[2])))

    def _split(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line and its cells."""
        start, size = 1, 0

        def decoded() -> Iterator[str]:
            nonlocal size
            for number, line in enumerate(_lines(chunks), 1):
                if (size := size + len(line)) > _MAX_ROW_BYTES:
                    raise InputError(
                        f"{self._path}, line {start} starts a row that is over a table's limit of "
                        f"{_MAX_ROW_BYTES >> 20} MiB. Shorten it, or close its quote."
                    )
                try:
                    yield line.rstrip(b"\r\n").decode() + "\n"
                except UnicodeDecodeError:
                    raise InputError(
                        f"{self._path}, line {number} is not UTF-8. Save the file as UTF-8. {FORMATS}"
                    ) from None

        reader = csv.reader(decoded(), delimiter=self._delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield start, cells
                start, size = reader.line_num + 1, 0
        except csv.Error as error:
            raise InputError(
                f'{self._path}, line {start} has a quote that is not closed or not doubled ({error}). Write " as "" '
                "inside a quoted cell."
            ) from error

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> Record | BadRow:
        cells, names = self._rows[index], self._names
        if any(cells[len(names) :]):
            return BadRow("has more cells than the header", ". Put quotes around a cell that holds the separator.")
        if self._hides_rows(cells):
            return BadRow(
                "has a quote that takes in the rows below it",
                '. Put quotes around a cell that starts with one, and write " as "" inside it.',
            )
        return {name: _cell(cell) for name, cell in zip(names, cells, strict=False) if name}

    def _hides_rows(self, cells: tuple[str, ...]) -> bool:
        """Whether a row has several lines, each of which would be a whole row if the quotes were only text.

        Prose has commas and semicolons, so with those the lines must also have a column of bare numbers in common.
        """
        text = self._delimiter.join(cells)
        if "\n" not in text or len(self._names) < 2:
            return False
        lines = [line.split(self._delimiter) for line in text.split("\n") if line.strip()]
        if len(lines) < 2 or not all(len(line) == len(self._names) and line[0].strip() for line in lines):
            return False
        numbered = [all(map(str.isdigit, column)) for column in zip(*lines, strict=True)]
        return self._delimiter == "\t" or (len(lines) > 2 and any(numbered) and not all(numbered))

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Lines end in LF, CRLF or CR. One that is over the limit is the last, and is cut short."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).splitlines(keepends=True)
        yield from whole
        if len(rest) > _MAX_ROW_BYTES:
            break
    yield rest


def _cell(text: str) -> Any:
    with suppress(BadRow):  # it is raised again if the column is one that the run reads
        return from_text(text) if text.strip() else None
    return text
