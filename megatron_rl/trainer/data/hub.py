"""Data sets from a folder or the hub, as the package `datasets` loads them."""

import hashlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError, suggest
from megatron_rl.trainer.data.arrow import ArrowTable
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.source import BadRow, Source
from megatron_rl.trainer.extras import import_extra


def open_dataset(
    config: DataConfig, path: Path, open_file: Callable[[Path], Source], *, held_out: bool
) -> list[Source]:
    """A folder's files go to `open_file` where `datasets` cannot make one table of them, or might merge their rows."""
    what = "a folder" if path.is_dir() else "no file, so it is taken as a hub name"
    datasets = import_extra("datasets", extra="hub", needed_by=f"data.path={path} is {what}. That")
    saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if saved and config.subset:
        raise InputError(f"{path} was written by save_to_disk, and has no subsets. Remove data.subset.")

    def load(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(str(path), *arguments)
        except Exception as error:  # the library's errors share no base class
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            hint = " Set data.subset." if "config name" in str(error).lower() else ""
            raise InputError(f"data.path={path} is {what}, and cannot be loaded: {error}{cause}{hint}") from error

    def files(builder: Any) -> list[Source]:
        splits = builder.config.data_files
        return [open_file(Path(file)) for file in splits[_split(config, path, splits, held_out)]]

    if saved:
        loaded = load(datasets.load_from_disk)
    elif not path.is_dir():
        loaded = load(datasets.load_dataset, config.subset)
    else:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would report reading a local folder to the hub
        builder = load(datasets.load_dataset_builder, config.subset)
        if builder.name == "csv" and _are_plain_tables(builder.config):  # pandas reads them, and takes any quote
            tables = files(builder)
            if any(isinstance(record, BadRow) for table in tables for record in table.scan(())):
                return tables
        try:
            loaded = load(datasets.load_dataset, config.subset)
        except InputError:
            if builder.name not in ("json", "csv", "parquet"):
                raise
            return files(builder)
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    split = _split(config, path, splits, held_out)
    table, digest = splits[split].data.table, hashlib.sha256()
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return [ArrowTable(f"{path}, split {split}", table, digest.hexdigest())]


def _are_plain_tables(options: Any) -> bool:
    """A data set's card may name archives, remote files, or a dialect that only pandas knows."""
    files = [Path(file) for split in options.data_files.values() for file in split]
    local = all(file.is_file() and file.suffix != ".zip" and {".csv", ".tsv"} & {*file.suffixes} for file in files)
    return local and not (options.column_names or options.escapechar)


def _split(config: DataConfig, path: Path, splits: Collection[Any], held_out: bool) -> str:
    names = list(map(str, splits))
    usual = ["test", "validation"] if held_out else ["train"]
    wanted = [config.split] if config.split else names if len(names) == 1 else usual
    if (split := next((name for name in wanted if name in names), None)) is None:
        missing, option = " or ".join(map(repr, wanted)), "eval.data.split" if held_out else "data.split"
        raise InputError(f"{path} has no split {missing}. Set {option}. {suggest(wanted[0], names)}")
    return split
