"""Tell which kind of data `data.path` names."""

import re

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.arrow import open_dataset, open_parquet
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.rows import PROMPT_KEYS, RARER_PROMPT_KEYS
from megatron_rl.trainer.data.source import Source
from megatron_rl.trainer.data.text_files import open_text

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")


def open_source(config: DataConfig) -> Source:
    path = config.path.expanduser()
    # A mistyped file name should be reported as one, and not be sent to the hub.
    local = path.parent.is_dir() or path.suffix.lower() in _FILE_SUFFIXES
    if path.is_dir() or (_HUB_NAME.fullmatch(path.as_posix()) and not local):
        return open_dataset(config)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"data.path={config.path} cannot be read: {error.strerror}.") from error
    if config.split or config.subset:
        raise InputError(f"{config.path} is one file, which has no splits. Remove data.split and data.subset.")
    if raw.startswith(b"PAR1"):
        return open_parquet(config.path, raw)
    return open_text(config.path, raw, [config.prompt_key] if config.prompt_key else PROMPT_KEYS + RARER_PROMPT_KEYS)
