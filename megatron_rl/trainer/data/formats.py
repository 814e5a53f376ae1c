"""Find the files that `data.path` names, tell the format of each, and open it."""

import bz2
import codecs
import glob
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

import pyarrow  # type: ignore[import-untyped]

from megatron_rl.errors import InputError
from megatron_rl.trainer.data.arrow import open_parquet
from megatron_rl.trainer.data.columns import PROMPT_KEYS, RARER_PROMPT_KEYS
from megatron_rl.trainer.data.config import DataConfig
from megatron_rl.trainer.data.hub import open_dataset
from megatron_rl.trainer.data.json_files import JsonLines, JsonList
from megatron_rl.trainer.data.source import FORMATS, Source
from megatron_rl.trainer.data.tables import Table

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".zip")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    # pzstd starts with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pyarrow.CompressedInputStream, compression="zstd"),
}
_NOT_READ = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"\x04\x22\x4d\x18": "compressed with LZ4",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"(?s).{257}ustar[\x00 ][\x200][\x000]": "a tar archive",
}
_WILDCARD = re.compile(r"[*?[]")
_CHUNK_BYTES = 2**18


def open_sources(config: DataConfig, *, held_out: bool) -> list[Source]:
    """Open each file once, in the order given. Those with no rows are left out."""
    paths: dict[str, Path] = {}
    for path in chain.from_iterable(map(_expand, config.paths)):
        paths.setdefault(os.path.realpath(path), path)
    sources: list[Source] = []
    for path in paths.values():
        # A mistyped file name should be reported as one, and not be sent to the hub.
        local = os.path.isdir(path.parent) or path.suffix.lower() in _FILE_SUFFIXES + _COMPRESSED_SUFFIXES
        if os.path.isdir(path) or (_HUB_NAME.fullmatch(path.as_posix()) and not local):
            sources += open_dataset(config, path, partial(_open_file, config), held_out=held_out)
        elif (config.split or config.subset) and os.path.exists(path):
            raise InputError(f"{path} is one file, which has no splits. Remove data.split and data.subset.")
        else:
            sources.append(_open_file(config, path))
    return list(filter(len, sources))


def _expand(given: Path) -> list[Path]:
    """A name that exists is no pattern, and neither is that of a folder above it. Folders count if no file matches."""
    path = Path(os.path.expanduser(given))
    base = next(filter(os.path.lexists, [path, *path.parents]), path)
    if not _WILDCARD.search(pattern := str(path.relative_to(base))):
        return [path]
    if not (found := sorted(base / name for name in glob.glob(pattern, root_dir=base, recursive=True))):
        raise InputError(f"data.path={given} matches no file.")
    return [match for match in found if not os.path.isdir(match)] or found


def _open_file(config: DataConfig, path: Path) -> Source:
    try:
        with path.open("rb") as file:
            start = file.peek()
            if not start and path.suffix.lower() in (".parquet", *_COMPRESSED_SUFFIXES):
                raise EOFError("it is empty, as a whole file of that format never is")
            stream = next((opener(file) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), file)
            return _open_chunks(config, path, iter(partial(stream.read, _CHUNK_BYTES), b""))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise InputError(f"data.path={path} cannot be read: {cause}.") from error


def _open_chunks(config: DataConfig, path: Path, chunks: Iterator[bytes]) -> Source:
    head = next(chunks, b"")
    if head.startswith(b"PAR1"):
        return open_parquet(path, b"".join([head, *chunks]), read_on=config.drop_bad_rows)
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
