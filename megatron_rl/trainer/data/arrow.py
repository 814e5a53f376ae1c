"""Parquet files, and data sets from a folder or the hub. Their rows stay in Arrow's form until they are read."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow  # type: ignore[import-untyped]

from megatron_rl.errors import InputError, suggest
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.source import MAX_ROW_BYTES, TOO_LARGE, BadRow, Record, Source
from megatron_rl.trainer.extras import import_extra

_UNREADABLE = (pyarrow.ArrowException, ValueError, OverflowError, KeyError)
_LISTS = (pyarrow.ListType, pyarrow.LargeListType, pyarrow.FixedSizeListType)


class ArrowTable(Source):
    pads_objects = True

    def __init__(self, name: str, table: Any, digest: str) -> None:
        self.name, self._table, self.digest = name, table, digest
        self._casts = [
            {field.name: _retyped(field.type, change) for field in table.schema}
            for change in (_coarse_time_and_float_text, _coarse_time_and_double)
        ]

    def __len__(self) -> int:
        return self._table.num_rows

    def read(self, index: int) -> Record | BadRow:
        row = self._table.slice(index, 1)
        if row.nbytes > MAX_ROW_BYTES:
            return BadRow(TOO_LARGE)
        try:
            return self._records(row)[0]
        except _UNREADABLE as error:
            return BadRow("has a value that Python cannot hold", f" ({error!s:.100}).")

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"

    def scan(self, columns: set[str]) -> Iterator[Record | BadRow]:
        """Of the other columns, only broken text and times can fail when their row is drawn."""
        try:
            self._table.validate(full=True)
        except _UNREADABLE:
            yield from super().scan(columns)
            return
        names = [
            field.name
            for field in self._table.schema
            if field.name.strip().lower() in columns or _retyped(field.type, _no_time) != field.type
        ]
        done = 0
        for batch in self._table.to_batches(max_chunksize=256):
            records = None
            if batch.nbytes <= MAX_ROW_BYTES:
                with suppress(*_UNREADABLE):
                    records = self._records(batch.select(names or [0]))
            yield from records or map(self.read, range(done, done + batch.num_rows))
            done += batch.num_rows

    def _records(self, rows: Any) -> list[Record]:
        """A float32 goes through its shortest text, so 2.7 stays 2.7. Python's times have no nanoseconds."""
        for at, field in enumerate(rows.schema):
            if self._casts[0][field.name] != field.type:
                column = rows.column(at)
                for types in self._casts:
                    column = column.cast(types[field.name], safe=False)
                rows = rows.set_column(at, field.name, column)
        return rows.to_pylist()


def _retyped(kind: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a type, or to those inside its lists, structs and maps."""
    types = pyarrow.types
    if not (types.is_struct(kind) or types.is_map(kind) or isinstance(kind, _LISTS)):
        return change(kind)
    fields = [kind.field(at) for at in range(kind.num_fields)]
    changed = [field.with_type(_retyped(field.type, change)) for field in fields]
    if changed == fields:
        return kind
    if types.is_map(kind):
        return pyarrow.map_(*changed[0].type)
    return pyarrow.struct(changed) if types.is_struct(kind) else pyarrow.large_list(changed[0])


def _coarse_time_and_float_text(kind: Any) -> Any:
    return pyarrow.string() if pyarrow.types.is_float32(kind) else _coarse_time_and_double(kind)


def _coarse_time_and_double(kind: Any) -> Any:
    types = pyarrow.types
    if types.is_timestamp(kind) and kind.unit == "ns":
        return pyarrow.timestamp("us", kind.tz)
    if (types.is_duration(kind) or types.is_time64(kind)) and kind.unit == "ns":
        return pyarrow.duration("us") if types.is_duration(kind) else pyarrow.time64("us")
    return pyarrow.float64() if types.is_float32(kind) else kind


def _no_time(kind: Any) -> Any:
    return pyarrow.null() if pyarrow.types.is_temporal(kind) else kind


def open_parquet(config: DataConfig, raw: bytes) -> ArrowTable:
    import pyarrow.parquet  # type: ignore[import-untyped]

    path = config.path
    try:
        file, first = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw)), 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > MAX_ROW_BYTES * group.num_rows > 0 and not config.drop_bad_rows:
                raise InputError(f"{path}: one of the rows {first} to {first + group.num_rows - 1} {TOO_LARGE}.")
            first += group.num_rows
        # In batches, since one array of nested text cannot pass 2 GiB.
        table = pyarrow.Table.from_batches(file.iter_batches(), file.schema_arrow)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from error
    return ArrowTable(str(path), table, hashlib.sha256(raw).hexdigest())


def open_dataset(config: DataConfig, *, held_out: bool) -> ArrowTable:
    path = Path(os.path.expanduser(config.path))
    what = "a folder" if path.is_dir() else "no file, so it is taken as a hub name"
    datasets = import_extra("datasets", extra="hub", needed_by=f"data.path={config.path} is {what}. That")
    saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if saved and config.subset:
        raise InputError(f"{config.path} was written by save_to_disk, and has no subsets. Remove data.subset.")
    if path.is_dir():
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would report reading a local folder to the hub
    try:
        loaded = datasets.load_from_disk(str(path)) if saved else datasets.load_dataset(str(path), config.subset)
    except Exception as error:  # the library's errors share no base class
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        hint = " Set data.subset." if "config name" in str(error).lower() else ""
        raise InputError(f"data.path={config.path} is {what}, and cannot be loaded: {error}{cause}{hint}") from error
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    usual = ["test", "validation"] if held_out else ["train"]
    wanted = [config.split] if config.split else list(splits) if len(splits) == 1 else usual
    if (split := next((name for name in wanted if name in splits), None)) is None:
        names, option = " or ".join(map(repr, wanted)), "eval.data.split" if held_out else "data.split"
        raise InputError(f"{config.path} has no split {names}. Set {option}. {suggest(wanted[0], splits)}")
    table, digest = splits[split].data.table, hashlib.sha256()
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return ArrowTable(f"{config.path}, split {split}", table, digest.hexdigest())
