"""A run's numbered checkpoints. Each holds several workers and the trainer's state, and is whole or absent.

A checkpoint is removed only after a newer one is whole, and a damaged one is never removed. One process uses a folder.
"""

import json
import math
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megatron_rl import InputError
from megatron_rl.disk import sync_to_disk

_FORMAT, _RECORD, _PARTIAL = 1, "trainer.json", ".partial-"


@dataclass(frozen=True, kw_only=True)
class Saved:
    """A whole checkpoint, with what `Checkpoints.save` was given."""

    path: Path
    step: int
    workers: list[str]
    state: Any
    score: float | None

    def load(self, workers: Mapping[str, Any]) -> None:
        """Load each `WorkerGroup` or `MegatronWorker` from the part of its name."""
        if sorted(workers) != self.workers:
            raise InputError(f"{self.path} holds the workers {self.workers}, but this run has {sorted(workers)}.")
        for name, worker in workers.items():
            worker.load_checkpoint(self.path / name)


class Checkpoints:
    """Provisional.

    Args:
        keep_last: How many of the latest checkpoints stay. The best stays too.
        best: Whether the highest or the lowest score is the best.
    """

    def __init__(self, folder: str | Path, *, keep_last: int = 2, best: Literal["max", "min"] = "max") -> None:
        if keep_last < 1 or best not in ("max", "min"):
            raise InputError(f"keep_last={keep_last} must be at least 1, and best={best!r} 'max' or 'min'.")
        self.folder, self._keep_last = Path(folder).expanduser().absolute(), keep_last
        self._sign = 1 if best == "max" else -1

    def latest(self) -> Saved | None:
        """Return the latest whole checkpoint, with a warning for each later one, or None if none was ever saved."""
        whole, damaged = self._scan()
        if damaged and not whole:
            raise InputError(
                f"No checkpoint is whole. {damaged[max(damaged)]} To start again, move {self.folder} away."
            )
        for step, problem in damaged.items():
            if step > whole[-1].step:
                warnings.warn(f"{problem} Going back to {whole[-1].path}.", stacklevel=2)
        return whole[-1] if whole else None

    def load_latest(self, workers: Mapping[str, Any]) -> Saved | None:
        """Load `latest`. One that fails its checksums is renamed, with a warning, unless no earlier one is whole."""
        while saved := self.latest():
            try:
                saved.load(workers)
                break
            except InputError as error:
                if " is damaged: " not in str(error) or len(self._scan()[0]) == 1:
                    raise
                warnings.warn(f"{error} Doing so. The damaged one is now {_set_aside(saved.path)}.", stacklevel=2)
        return saved

    def best(self) -> Saved | None:
        """Return the whole checkpoint with the best score, the earliest of equals, or None if none has a score."""
        scored = [saved for saved in self._scan()[0] if saved.score is not None]
        return max(scored, key=lambda saved: self._sign * (saved.score or 0), default=None)

    def save(self, step: int, workers: Mapping[str, Any], state: Any, *, score: float | None = None) -> Path:
        """Write a checkpoint, and then remove those that need not stay. A score that is not finite counts as none."""
        whole, damaged = self._scan()
        if step < (first := whole[-1].step + 1 if whole else 0):
            raise InputError(f"step={step} must be at least {first}, to be the latest in {self.folder}.")
        if bad := [name for name in workers if not name.isidentifier()]:
            raise InputError(f"A worker's name becomes a folder's, so {bad[0]!r} must be an identifier.")
        _check_json(state)
        score = float(score) if score is not None and math.isfinite(score) else None
        record = {"format": _FORMAT, "workers": sorted(workers), "state": state, "score": score}
        path = self.folder / f"step-{step:06d}"
        with self._staging() as staging:
            for name, worker in workers.items():
                worker.save_checkpoint(staging / name)
                if not (staging / name).is_dir():
                    raise InputError(f"The {name}'s ranks see another {self.folder}. Save to a shared file system.")
            sizes = {file.relative_to(staging).as_posix(): file.stat().st_size for file in staging.glob("*/*")}
            (staging / _RECORD).write_text(json.dumps(record | {"files": sizes}, indent=1), encoding="utf-8")
            sync_to_disk(staging / _RECORD, staging)
            if step in damaged:
                _set_aside(path)
            staging.rename(path)
            sync_to_disk(self.folder)
        best = self.best()
        for old in self._scan()[0][: -self._keep_last]:
            if best is None or old.path != best.path:  # renamed first, so that a kill leaves no half of it in view
                shutil.rmtree(old.path.rename(self.folder / f"{_PARTIAL}{old.path.name}"), ignore_errors=True)
        return path

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        for leftover in self.folder.glob(f"{_PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        staging = self.folder / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
        try:
            staging.mkdir(parents=True)
            yield staging
        except OSError as error:
            raise InputError(f"A checkpoint could not be written in {self.folder}: {error}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _scan(self) -> tuple[list[Saved], dict[int, str]]:
        """Return the whole checkpoints in order, and by step what is wrong with the others."""
        steps = {int(path.name[5:]): path for path in self.folder.glob("step-*") if re.fullmatch(r"\d+", path.name[5:])}
        whole, damaged = [], {}
        for step, path in sorted(steps.items()):
            try:
                whole.append(_read(path, step))
            except InputError:
                raise
            except (OSError, ValueError, KeyError, TypeError) as error:
                damaged[step] = f"{path} is damaged: {error}."
        return whole, damaged


def _read(path: Path, step: int) -> Saved:
    """Only the files' sizes are compared. A worker compares their checksums when it loads them."""
    record = json.loads((path / _RECORD).read_bytes())
    if record["format"] != _FORMAT:
        raise InputError(
            f"{path} has format {record['format']!r}, and this release reads {_FORMAT}. Upgrade megatron-rl."
        )
    for name, size in dict(record["files"]).items():
        if (found := (path / name).stat().st_size) != size:
            raise ValueError(f"{name} has {found} bytes, not {size}")
    return Saved(path=path, step=step, workers=record["workers"], state=record["state"], score=record["score"])


def _set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))


def _check_json(state: Any) -> None:
    try:
        unchanged = json.loads(json.dumps(state, allow_nan=False)) == state
    except (TypeError, ValueError) as error:
        raise InputError(f"The trainer's state cannot be written as JSON: {error}") from error
    if not unchanged:
        raise InputError("JSON would change the trainer's state. Use lists for tuples, and strings for keys.")
