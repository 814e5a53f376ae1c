"""Tell which kind of data `data.path` names, and open it."""

import bz2
import codecs
import gzip
import hashlib
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.arrow import open_dataset, open_parquet
from megatron_rl.trainer.data.columns import PROMPT_KEYS, RARER_PROMPT_KEYS
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.json_files import JsonLines, JsonList
from megatron_rl.trainer.data.source import FORMATS, Source
from megatron_rl.trainer.data.tables import Table

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".zst", ".zip")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_READ = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"\x04\x22\x4d\x18": "compressed with LZ4",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"(?s).{257}ustar[\x00 ][\x200][\x000]": "a tar archive",
}
_CHUNK_BYTES = 2**20


def open_sources(config: DataConfig, *, held_out: bool) -> list[Source]:
    return [open_source(config.model_copy(update={"path": path}), held_out=held_out) for path in config.paths]


def open_source(config: DataConfig, *, held_out: bool) -> Source:
    path = Path(os.path.expanduser(config.path))
    # A mistyped file name should be reported as one, and not be sent to the hub.
    local = path.parent.is_dir() or path.suffix.lower() in _FILE_SUFFIXES + _COMPRESSED_SUFFIXES
    try:
        if path.is_dir() or (_HUB_NAME.fullmatch(path.as_posix()) and not local):
            return open_dataset(config, held_out=held_out)
        with path.open("rb") as file:
            if config.split or config.subset:
                raise InputError(f"{config.path} is one file, which has no splits. Remove data.split and data.subset.")
            start = file.peek()
            stream = next((opener(file) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), file)
            return _open_file(config, iter(partial(stream.read, _CHUNK_BYTES), b""))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise InputError(f"data.path={config.path} cannot be read: {cause}.") from error


def _open_file(config: DataConfig, chunks: Iterator[bytes]) -> Source:
    path, head = config.path, next(chunks, b"")
    if head.startswith(b"PAR1"):
        return open_parquet(config, b"".join([head, *chunks]))
    for magic, kind in _NOT_READ.items():
        if re.match(magic, head):
            raise InputError(f"{path} is {kind}. Unpack or export it first. {FORMATS}")
    digest = hashlib.sha256()
    chunks = _as_utf8(path, chain([head], chunks), json.detect_encoding(head), digest.update)
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    name = Path(path.stem) if path.suffix.lower() in _COMPRESSED_SUFFIXES else path
    source: Source
    if name.suffix.lower() in (".csv", ".tsv") and head.strip():
        source = Table(path, chunks, [config.prompt_key] if config.prompt_key else PROMPT_KEYS + RARER_PROMPT_KEYS)
    elif head.lstrip().startswith(b"["):
        source = JsonList(path, chunks, read_on=config.drop_bad_rows)
    else:
        source = JsonLines(path, chunks, read_on=config.drop_bad_rows)
    source.name, source.digest = str(path), digest.hexdigest()
    return source


def _as_utf8(path: Path, chunks: Iterator[bytes], encoding: str, record: Callable[[bytes], None]) -> Iterator[bytes]:
    """Yield chunks that are not empty, without a byte-order mark. What is not text is left for its row to report."""
    errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
    if encoding != "utf-8":
        chunks = (text.encode(errors=errors) for text in codecs.iterdecode(chunks, encoding, errors))
    try:
        for chunk in filter(None, chunks):
            record(chunk)
            yield chunk
    except UnicodeDecodeError as error:
        raise InputError(f"{path} starts as {encoding.upper()}, but is not ({error.reason}). {FORMATS}") from error
