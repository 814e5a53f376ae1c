"""Parquet files and other Arrow tables. Rows stay in Arrow's form, and are read as the values that the user wrote."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]
from pyarrow import types

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.json_files import parse_damaged
from megatron_rl.trainer.data.source import (
    MAX_ROW_BYTES,
    TOO_LARGE,
    BadRow,
    Record,
    Source,
    Unpadded,
    distinct,
    is_used,
    mend,
)

_UNREADABLE = (pyarrow.ArrowException, ValueError, OverflowError, KeyError)
_SCANNED_ROWS = 256


class ArrowTable(Source):
    pads_objects = True

    def __init__(self, name: str, table: Any, digest: str) -> None:
        self.name, self.digest = name, digest
        self._stored_names, self._names = table.column_names, distinct(table.column_names)
        self._batches = table.to_batches()  # a table would search its batches one by one for each row
        self._starts = [0, *accumulate(map(len, self._batches))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int, used: Collection[str] = ()) -> Record | BadRow:
        at = bisect_right(self._starts, index) - 1
        row = self._batches[at].slice(index - self._starts[at], 1)
        if _size(row) > MAX_ROW_BYTES:
            return BadRow(TOO_LARGE)
        try:
            return {name: _values(array, name, used)[0] for name, array in zip(self._names, row.columns, strict=True)}
        except BadRow as bad:
            return bad

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"

    def scan(self, used: Collection[str]) -> Iterator[Record | BadRow]:
        names = {at: name for at, name in enumerate(self._names) if is_used(name, used)}
        if twice := [name for name in names.values() if self._stored_names.count(name) > 1]:
            raise InputError(f"{self.name} has two columns named {twice[0]!r}. Rename one.")
        for first, batch in zip(self._starts, self._batches, strict=False):
            for start in range(0, len(batch), _SCANNED_ROWS):
                rows, records = batch.slice(start, _SCANNED_ROWS), None
                if _size(rows) <= MAX_ROW_BYTES:
                    with suppress(BadRow):
                        columns = [_values(rows.column(at), name, used) for at, name in names.items()]
                        records = [dict(zip(names.values(), row, strict=True)) for row in zip(*columns, strict=True)]
                yield from records or (self.read(first + start + at, used) for at in range(len(rows)))


def _size(rows: Any) -> int:
    """Arrow counts all that a dictionary or a view might refer to, so those columns are measured as plain values."""
    size = 0
    for array in rows.columns:
        if types.is_dictionary(array.type):
            array = array.dictionary_decode()
        elif types.is_string_view(array.type) or types.is_binary_view(array.type):
            array = array.cast(pyarrow.large_binary())
        size += array.nbytes
    return size


def _values(array: Any, path: str, used: Collection[str]) -> list[Any]:
    """Return the values of the column or field at the dotted `path`, or raise `BadRow` for a used one with damage."""
    kind = array.type
    if isinstance(kind, pyarrow.JsonType):
        return [text and _json(text, path, used) for text in _texts(array.storage)]
    if isinstance(kind, pyarrow.BaseExtensionType) and kind not in (pyarrow.uuid(), pyarrow.bool8()):
        return _values(array.storage, path, used)
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode(), path, used)
    if types.is_struct(kind):
        names = [field.name for field in kind]
        fields = [_values(field, f"{path}.{name}", used) for name, field in zip(names, array.flatten(), strict=True)]
        rows = zip(array.is_valid().to_pylist(), *fields, strict=True)
        return [dict(zip(names, row, strict=True)) if valid else None for valid, *row in rows]
    if types.is_map(kind):
        maps = _values(array.cast(pyarrow.list_(kind.field(0))), path, used)
        return [None if pairs is None else _object(pairs) for pairs in maps]
    if types.is_nested(kind) and not types.is_union(kind):
        flat = iter(_values(array.flatten(), path, used))
        return [None if size is None else list(islice(flat, size)) for size in array.value_lengths().to_pylist()]
    return _plain_values(array, path, used)


def _plain_values(array: Any, path: str, used: Collection[str]) -> list[Any]:
    kind = array.type
    if types.is_temporal(kind):
        return _times(array, path, used)
    try:
        values = array.to_pylist()
    except UnicodeDecodeError:
        return [text and mend(text, path, used) for text in _texts(array)]
    if types.is_float32(kind) or types.is_float16(kind):
        narrow = np.float32 if types.is_float32(kind) else np.float16
        return [value and float(str(narrow(value))) for value in values]  # by the shortest spelling, so 2.7 stays 2.7
    if types.is_decimal(kind):
        return [None if value is None else _number(value) for value in values]
    # `bytes` is where `datasets` keeps an image or a sound.
    if kind in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view()) and not path.endswith(".bytes"):
        return [None if value is None else _text_or_bytes(value) for value in values]
    return values


def _texts(array: Any) -> list[str | None]:
    raw = array.cast(pyarrow.large_binary()).to_pylist()
    return [None if value is None else value.decode(errors="surrogateescape") for value in raw]


def _json(text: str, path: str, used: Collection[str]) -> Any:
    try:
        return parse_damaged(text, path, used, Unpadded)
    except BadRow:
        if is_used(path, used):
            raise
    except ValueError:
        pass  # `datasets` checks only the first values of a column that it casts to JSON
    return mend(text, path, used)


def _object(pairs: list[Record]) -> Any:
    """A map whose keys cannot be a dict's stays a list."""
    with suppress(TypeError):
        return Unpadded(pair.values() for pair in pairs)  # type: ignore[misc]
    return pairs


def _number(value: Decimal) -> int | float | str:
    """Return what JSON would give, or the digits if a float cannot hold them."""
    if value == int(value):
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else f"{value:f}".rstrip("0")


def _text_or_bytes(value: bytes) -> str | bytes:
    with suppress(UnicodeDecodeError):
        return value if b"\0" in value else value.decode()
    return value


def _times(array: Any, path: str, used: Collection[str]) -> list[Any]:
    """Python's times have no nanoseconds. One that Python cannot hold stands as the number that the file has."""
    kind, times = array.type, []
    if types.is_timestamp(kind) and kind.unit == "ns":
        kind = pyarrow.timestamp("us", kind.tz)
    elif (types.is_duration(kind) or types.is_time64(kind)) and kind.unit == "ns":
        kind = pyarrow.duration("us") if types.is_duration(kind) else pyarrow.time64("us")
    for stored, time in zip(array, array.cast(kind, safe=False), strict=True):
        try:
            times.append(time.as_py())
        except _UNREADABLE as error:
            if is_used(path, used):
                raise BadRow("has a time that Python cannot hold", f" in {path!r} ({error!s:.100}).") from None
            times.append(stored.value)
    return times


def open_parquet(path: Path, raw: bytes, *, read_on: bool) -> ArrowTable:
    """`read_on` says whether the other rows are needed if one is too large."""
    try:
        file, batches, first = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw)), [], 1
        for at in range(file.num_row_groups):
            group = file.metadata.row_group(at)
            if group.total_byte_size > MAX_ROW_BYTES * group.num_rows > 0 and not read_on:
                raise InputError(f"{path}: one of the rows {first} to {first + group.num_rows - 1} {TOO_LARGE}.")
            first += group.num_rows
            # One array of nested values can neither pass 2 GiB nor join the dictionaries of two groups.
            batches += file.iter_batches(row_groups=[at])
        table = pyarrow.Table.from_batches(batches, file.schema_arrow)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from error
    return ArrowTable(str(path), table, hashlib.sha256(raw).hexdigest())
