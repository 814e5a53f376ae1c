"""JSONL, JSON and CSV files."""

import ast
import csv
import hashlib
import io
import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pydantic_core

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.source import BadRow, Record, Source

_FORMATS = "Give JSONL, a JSON list of objects, parquet, or a table named .csv or .tsv."
_HEADER_WITHIN = 50


def open_text(path: Path, raw: bytes, prompt_keys: Sequence[str]) -> Source:
    encoding = json.detect_encoding(raw)  # by the byte-order mark, which decoding takes off
    if encoding != "utf-8":
        raw = _decode(path, raw, encoding).encode()
    source: Source
    if path.suffix.lower() in (".csv", ".tsv") and raw.strip():
        source = Table(path, _decode(path, raw), prompt_keys)
    elif raw[:4096].lstrip().startswith(b"["):
        source = JsonList(path, _decode(path, raw))
    else:
        source = JsonLines(path, raw)
    source.digest = hashlib.sha256(raw).hexdigest()
    return source


def _decode(path: Path, raw: bytes, encoding: str = "utf-8") -> str:
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line} is not UTF-8. Save the file as UTF-8. {_FORMATS}") from error


def _record(value: Any) -> Record | BadRow:
    return value if isinstance(value, dict) else BadRow("is not a JSON object", f": {value!r:.60}.")


class JsonLines(Source):
    """Keeps the bytes and where each line starts, as parsed rows would take several times the memory."""

    def __init__(self, path: Path, raw: bytes) -> None:
        self._path, self._raw, self._starts, self._lines = path, raw, array("q"), array("q")
        start = 0
        for number, line in enumerate(io.BytesIO(raw), 1):  # splits at \n alone; other separators may be in a string
            if not line.isspace():
                self._starts.append(start)
                self._lines.append(number)
            start += len(line)
        self._starts.append(start)

    def __len__(self) -> int:
        return len(self._lines)

    def read(self, index: int) -> Record | BadRow:
        line = self._raw[self._starts[index] : self._starts[index + 1]]
        try:
            return _record(pydantic_core.from_json(line, cache_strings="keys"))
        except ValueError:  # the standard parser is slower, but takes more and explains better
            try:
                return _record(json.loads(line.decode("utf-8-sig")))
            except UnicodeDecodeError:
                return BadRow("is not UTF-8", f". Save the file as UTF-8. {_FORMATS}")
            except json.JSONDecodeError as error:
                return BadRow("is not JSON", f" ({error.msg}: column {error.pos + 1}). {_FORMATS}")

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"


class JsonList(Source):
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        try:
            self._items = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno} is not JSON ({error.msg}). {_FORMATS}") from error

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> Record | BadRow:
        return _record(self._items[index])

    def where(self, index: int) -> str:
        return f"{self._path}, item {index + 1}"


class Table(Source):
    """The header is the row that names a prompt column, and the separator is the one that makes it do so."""

    def __init__(self, path: Path, text: str, prompt_keys: Sequence[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
        self._path, file = path, io.StringIO(text, newline=None)
        delimiter, header_line, header = self._find_header(file, prompt_keys)
        self._names, self.decimal_comma = [name.strip() for name in header], delimiter == ";"
        names = [name.lower() for name in self._names if name]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{path}, line {header_line} has two columns named {repeated[0]!r}. Rename one.")
        self._rows: list[tuple[str, ...]] = []
        self._lines = array("q")
        for line, cells in self._split(file, delimiter):
            if line > header_line and cells != header and any(map(str.strip, cells)):
                self._rows.append(tuple(cells))
                self._lines.append(line)

    def _split(self, file: io.StringIO, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        file.seek(0)
        reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f'{self._path}, line {line} has a quote that is not closed or not doubled ({error}). Write " as "" '
                "inside a quoted cell."
            ) from error

    def _find_header(self, file: io.StringIO, prompt_keys: Sequence[str]) -> tuple[str, int, list[str]]:
        wanted = {key.lower() for key in prompt_keys}
        found = [
            (delimiter, line, cells)
            for delimiter in ",;\t|"
            for line, cells in islice(self._split(file, delimiter, strict=False), _HEADER_WITHIN)
            if any(cell.strip().lower() in wanted for cell in cells)
        ]
        if not found:
            file.seek(0)
            raise InputError(
                f"{self._path} starts with {file.readline().strip()!r:.100}, and has no header that names one of "
                f"{list(prompt_keys)}. Add a header, or set data.prompt_key."
            )
        # A title is one cell, and may be such a name too.
        return min(found, key=lambda header: (sum(map(bool, header[2])) == 1, header[1], -len(header[2])))

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> Record | BadRow:
        cells, names = self._rows[index], self._names
        if any(cells[len(names) :]):
            return BadRow("has more cells than the header", ". Put quotes around a cell that holds the separator.")
        return {name: _cell(cell) for name, cell in zip(names, cells, strict=False) if name}

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"


def _cell(text: str) -> Any:
    """A list of messages stands in a cell as JSON, or as pandas writes it."""
    if text.startswith("[{") and "role" in text:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(text)
    return text if text.strip() else None
