"""JSONL and JSON files. They are read in pieces, so that a row over the limit is never held whole."""

import json
from array import array
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.source import FORMATS, MAX_ROW_BYTES, TOO_LARGE, BadRow, Record, Source, is_used, mend

_NOT_JSON = "is not JSON"
_MAX_DEPTH, _MAX_DIGITS = 200, 4300  # the fast parser's limit, and that of Python's `int`
_TOO_DEEP = f"is nested more than {_MAX_DEPTH} levels deep"
_STRUCTURE = np.isin(np.arange(256), list(b'"[]{},'))


class JsonLines(Source):
    """Keeps each row's bytes, as parsed rows would take several times the memory.

    Args:
        read_on: Whether the rows after one that is too large are needed.
    """

    def __init__(self, path: Path, chunks: Iterable[bytes], *, read_on: bool) -> None:
        self._path, self._lines = path, array("q")
        self._rows: list[bytes | None] = []
        # At \n alone, since other separators may be in a string. Files that were joined each bring a byte-order mark.
        for number, line in enumerate(_join(chunk.split(b"\n") for chunk in chunks), 1):
            if line is None or (line and not line.isspace()):
                self._rows.append(line and line.removeprefix(b"\xef\xbb\xbf"))
                self._lines.append(number)
            if line is None and not read_on:
                break

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int, used: Collection[str] = ()) -> Record | BadRow:
        return _parse(self._rows[index], used)

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"


class JsonList(Source):
    """Like `JsonLines`. An item that is not JSON is a fault of the whole file, since it may hide where others start."""

    def __init__(self, path: Path, chunks: Iterable[bytes], *, read_on: bool) -> None:
        self._path, self._closed = path, False
        self._parts: list[bytes | None] = []  # what is before the list, each item, and what is after it
        for part in _join(self._split(chunks)):
            self._parts.append(part)
            if part is None and not read_on:
                self._parts.append(b"")
                return
        last = self._parts[-1]
        if not self._closed or last is None or last.strip():
            fault = "text follows the end of the list" if self._closed else "a list, object or string is not closed"
            raise InputError(f"{path}, line {self._line(len(self._parts) - 1)} {_NOT_JSON} ({fault}). {FORMATS}")
        if len(self) == 1 and self._parts[1] is not None and not self._parts[1].strip():
            del self._parts[1]

    def _split(self, chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
        """Cut each chunk at the outer list's brackets and commas."""
        depth, quoted, escape = 0, False, b""
        for chunk in chunks:
            masked = (escape + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(escape) :]
            escape = b"\\" if masked.endswith(b"\\") else b""
            codes = np.frombuffer(masked, np.uint8)
            at = np.flatnonzero(_STRUCTURE[codes])
            if self._closed or not len(at):
                yield [chunk]
                continue
            marks = codes[at]
            in_string = np.logical_xor.accumulate(marks == ord('"')) ^ quoted
            opens, closes, commas = (np.isin(marks, list(kind)) & ~in_string for kind in (b"[{", b"]}", b","))
            depths = depth + np.cumsum(opens) - np.cumsum(closes)
            cuts = at[(opens | commas) & (depths == 1)].tolist()
            if len(ends := at[closes & (depths == 0)]):
                self._closed, cuts = True, [*(cut for cut in cuts if cut < ends[0]), int(ends[0])]
            depth, quoted = int(depths[-1]), bool(in_string[-1])
            yield [chunk[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(chunk)], strict=True)]

    def _line(self, part: int) -> int:
        text = self._parts[part] or b""
        before = [*filter(None, self._parts[:part]), text[: len(text) - len(text.lstrip())]]
        return 1 + sum(earlier.count(b"\n") for earlier in before)

    def __len__(self) -> int:
        return len(self._parts) - 2

    def read(self, index: int, used: Collection[str] = ()) -> Record | BadRow:
        record = _parse(self._parts[index + 1], used)
        if isinstance(record, BadRow) and record.reason == _NOT_JSON:
            raise InputError(f"{self._path}: the item at line {self._line(index + 1)} {_NOT_JSON}{record.detail}")
        return record

    def where(self, index: int) -> str:
        return f"{self._path}, item {index + 1}"


def _join(cut_chunks: Iterable[list[bytes]]) -> Iterator[bytes | None]:
    """Yield the rows, given each chunk as cut at their ends. A row over the limit is None, as soon as that is known."""
    pending: list[bytes] = []
    size = 0
    for first, *others in cut_chunks:
        if size <= MAX_ROW_BYTES:
            pending.append(first)
            if (size := size + len(first)) > MAX_ROW_BYTES:
                pending.clear()
                yield None
        if others:
            if pending:
                yield b"".join(pending)
            yield from others[:-1]
            pending, size = [others[-1]], len(others[-1])
    if pending:
        yield b"".join(pending)


def _parse(row: bytes | None, used: Collection[str]) -> Record | BadRow:
    if row is None:
        return BadRow(TOO_LARGE)
    try:
        value = pydantic_core.from_json(row, cache_strings="keys")
    except ValueError as refusal:
        try:
            value = parse_damaged(row.decode(errors="surrogateescape"), "", used)
        except BadRow as bad:
            return bad
        except ValueError:
            return BadRow(_NOT_JSON, f" ({str(refusal).replace(' at line 1 column', ': column')}). {FORMATS}")
    return value if isinstance(value, dict) else BadRow("is not a JSON object", f": {value!r:.60}.")


def parse_damaged(text: str, path: str, used: Collection[str], objects: type[Record] = dict) -> Any:
    """Parse JSON that may hold broken text or a huge number, which becomes text. It is slower than a strict parse.

    Raises:
        BadRow: If such a value is used, or the nesting is too deep.
        ValueError: If the text is not JSON.
    """

    def mended(value: Any, path: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise BadRow(_TOO_DEEP)
        if isinstance(value, dict):
            paths = {key: f"{path}.{key}" if path else key for key in value}
            return objects({mend(key, at, used): mended(value[key], at, depth + 1) for key, at in paths.items()})
        if isinstance(value, list):
            return [mended(item, path, depth + 1) for item in value]
        if isinstance(value, Decimal) and is_used(path, used):
            raise BadRow(f"has a number of more than {_MAX_DIGITS:,} digits", f" in {path!r}.")
        return mend(str(value), path, used) if isinstance(value, str | Decimal) else value

    try:
        return mended(json.loads(text, strict=False, parse_int=_whole_number), path, 0)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None


def _whole_number(digits: str) -> int | Decimal:
    return int(digits) if len(digits) <= _MAX_DIGITS else Decimal(digits)
