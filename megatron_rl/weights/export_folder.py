"""Put an export in a folder that may hold other things. Only unchanged files of an earlier export are ever deleted.

Other files that are in the way move to a subfolder `earlier-N`, and the rest stay. An export that fails leaves the
folder as it was. One that is killed loses no file, and leaves no mix of two models that would load.
"""

import filecmp
import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from megatron_rl.disk import staging_folder, sync_to_disk
from megatron_rl.errors import InputError

_RECORD = re.compile(r"\.megatron-rl-\w+\.json")
_CONFIGS = ("config.json", "adapter_config.json")  # nothing loads without its config


@contextmanager
def exporting(folder: Path, kind: str, rivals: Callable[[set[Path]], set[Path]]) -> Iterator[Path]:
    """Yield an empty folder, whose files go into `folder` at the end of the block.

    Args:
        rivals: Given the files of the earlier export, returns the others that cannot stay beside the new one.
    """
    with writing(folder, kind), staging_folder(folder, ".megatron-rl-partial-") as staging:
        yield staging
        record(staging, kind)
        earlier = exported(folder, kind)
        _publish(staging, folder, earlier | rivals(earlier))


@contextmanager
def writing(folder: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"The {kind} could not be written in {folder}: {error}") from error


def record(folder: Path, kind: str) -> None:
    """Note that all the files in the folder are one export."""
    files = _files(folder)
    sync_to_disk(*files)
    stamps = {file.relative_to(folder).as_posix(): _stamp(file) for file in files}
    _record_file(folder, kind).write_text(json.dumps(stamps, indent=1) + "\n", encoding="utf-8")
    sync_to_disk(_record_file(folder, kind))


def exported(folder: Path, kind: str) -> set[Path]:
    """Return the files that the folder's export wrote, and that have not changed since."""
    try:
        stamps = dict(json.loads(_record_file(folder, kind).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return set()
    files = {folder / name: stamp for name, stamp in stamps.items() if not {"", ".."} & set(name.split("/"))}
    return {file for file, stamp in files.items() if file.is_file() and _stamp(file) == stamp}


def is_weights(file: Path) -> bool:
    return file.suffix in (".safetensors", ".bin")


def _publish(staging: Path, folder: Path, in_the_way: set[Path]) -> None:
    new = {folder / file.relative_to(staging): file for file in sorted(_files(staging), key=_is_config)}
    old = in_the_way | {file for file in new if file.exists() or file.is_symlink()}
    records = {file for file in old if _RECORD.fullmatch(file.name)}
    same = {file for file in old & new.keys() if _is_same(file, new[file])} | records
    ours = same.union(*(exported(file.parent, file.stem.rpartition("-")[2]) for file in records))
    if old == new.keys() and old <= ours and len(old - same) == 1:  # then the folder is whole at every moment
        for target in (*same, *(old - same)):
            new[target].replace(target)
        sync_to_disk(*{file.parent for file in new})
        return

    aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
    moved = {file: aside / file.relative_to(folder) for file in sorted(old, key=_is_config, reverse=True)}
    moves = [*moved.items(), *((file, target) for target, file in new.items())]
    try:
        with ExitStack() as undo:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
                undo.callback(target.rename, source)
            sync_to_disk(*{target.parent for _, target in moves})
            undo.pop_all()
        if not any(map(is_weights, old - ours)):  # another's weights keep the config and tokenizer that were with them
            for file in old & ours:
                moved[file].unlink()
    finally:
        for emptied in sorted({aside, *(file.parent for file in (*moved, *moved.values()))} - {folder}, reverse=True):
            with suppress(OSError):
                emptied.rmdir()


def _is_same(old: Path, new: Path) -> bool:
    return not is_weights(old) and old.is_file() and filecmp.cmp(old, new, shallow=False)


def _is_config(file: Path) -> bool:
    return file.name in _CONFIGS


def _files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _record_file(folder: Path, kind: str) -> Path:
    return folder / f".megatron-rl-{kind}.json"


def _stamp(file: Path) -> dict[str, int]:
    """A checksum would read the whole model twice more. A file that was copied here counts as another's."""
    status = file.lstat()
    return {"bytes": status.st_size, "modified_ns": status.st_mtime_ns}
