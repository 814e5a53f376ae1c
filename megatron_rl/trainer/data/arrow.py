"""Parquet files, and data sets from a folder or the hub. Their rows stay in Arrow's form until they are read."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError, suggest
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.source import Record, Source
from megatron_rl.trainer.extras import import_extra


class ArrowTable(Source):
    def __init__(self, name: str, table: Any, digest: str) -> None:
        self._name, self._table, self.digest = name, table, digest

    def __len__(self) -> int:
        return self._table.num_rows

    def read(self, index: int) -> Record:
        return self._table.slice(index, 1).to_pylist()[0]

    def where(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"

    def scan(self, columns: set[str]) -> Iterator[Record]:
        names = [name for name in self._table.column_names if name.strip().lower() in columns]
        for batch in self._table.select(names or [0]).to_batches(max_chunksize=256):
            yield from batch.to_pylist()


def open_parquet(path: Path, raw: bytes) -> ArrowTable:
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw))
        # In batches, since one array of nested text cannot pass 2 GiB.
        table = pyarrow.Table.from_batches(file.iter_batches(), file.schema_arrow)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from error
    return ArrowTable(str(path), table, hashlib.sha256(raw).hexdigest())


def open_dataset(config: DataConfig) -> ArrowTable:
    path = config.path.expanduser()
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
    split = config.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"{config.path} has no split {split!r}. Set data.split. {suggest(split, splits)}")
    table, digest = splits[split].data.table, hashlib.sha256()
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return ArrowTable(f"{config.path}, split {split}", table, digest.hexdigest())
