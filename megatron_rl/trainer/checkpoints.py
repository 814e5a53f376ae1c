"""A run's numbered checkpoints. Each holds several workers and the trainer's state, and is whole or absent.

A checkpoint is removed only after a newer one is whole. One that is damaged, cannot be read, or holds a file that we
did not save is never removed. One process uses a folder.
"""

import json
import math
import os
import re
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from megatron_rl import DamagedError, InputError, WorkerError
from megatron_rl.background import in_background
from megatron_rl.disk import atomic_folder, staging_folder, sync_to_disk

_FORMAT, _RECORD, _PARTIAL = 1, "trainer.json", ".partial-"
_POLL_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Saved:
    """A whole checkpoint, with what `Checkpoints.save` was given."""

    path: Path
    step: int
    workers: list[str]
    state: Any
    score: float | None
    setting: str | None = None

    def load(self, workers: Mapping[str, Any]) -> None:
        """Load each `WorkerGroup` or `MegatronWorker` from the part of its name."""
        if sorted(workers) != self.workers:
            raise InputError(f"{self.path} holds the workers {self.workers}, but this run has {sorted(workers)}.")
        for name, worker in workers.items():
            worker.load_checkpoint(self.path / name)


class _Found(NamedTuple):
    whole: list[Saved]  # in order
    damaged: dict[int, str]  # by step, what is wrong
    unreadable: dict[int, str]


class _Writing(NamedTuple):
    """A save in the background. `ended` tells its thread that the workers will write no more."""

    workers: list[Any]
    ended: threading.Event
    outcome: "Future[None]"


class Checkpoints:
    """Provisional.

    Args:
        keep_last: How many of the latest checkpoints stay. The best of each setting stays too.
        best: Whether the highest or the lowest score is the best.
    """

    def __init__(self, folder: str | Path, *, keep_last: int = 2, best: Literal["max", "min"] = "max") -> None:
        if keep_last < 1 or best not in ("max", "min"):
            raise InputError(f"keep_last={keep_last} must be at least 1, and best={best!r} 'max' or 'min'.")
        self.folder, self._keep_last = Path(folder).expanduser().absolute(), keep_last
        self._sign = 1 if best == "max" else -1
        self._background: _Writing | None = None

    def latest(self) -> Saved | None:
        """Return the latest whole checkpoint, with a warning for each later one, or None if none was ever saved."""
        self.wait()
        whole, damaged, unreadable = self._scan()
        if unreadable and not (whole and whole[-1].step > max(unreadable)):
            raise InputError(unreadable[max(unreadable)])
        if damaged and not whole:
            raise InputError(
                f"No checkpoint is whole. {damaged[max(damaged)]} To start again, move {self.folder} away."
            )
        for step, problem in damaged.items():
            if step > whole[-1].step:
                warnings.warn(f"{problem} Going back to {whole[-1].path}.", stacklevel=2)
        return whole[-1] if whole else None

    def load_latest(self, workers: Mapping[str, Any], check: Callable[[Saved], None] | None = None) -> Saved | None:
        """Load `latest`. One that fails its checksums is renamed, with a warning, unless no earlier one is whole.

        Args:
            check: May raise to refuse a checkpoint, before any of it is loaded.
        """
        while saved := self.latest():
            if check:
                check(saved)
            try:
                saved.load(workers)
                break
            except DamagedError as error:
                if len(self._scan().whole) == 1:
                    raise
                warnings.warn(f"{error} Doing so. The damaged one is now {_set_aside(saved.path)}.", stacklevel=2)
        return saved

    def best(self) -> Saved | None:
        """Return the checkpoint with the best score, the earliest of equals, under the latest score's setting."""
        self.wait()
        scored = [saved for saved in self._scan().whole if saved.score is not None]
        return self._best_by_setting(scored)[scored[-1].setting] if scored else None

    def keep(self, path: Path) -> None:
        """Never remove this checkpoint."""
        (path / "KEEP").write_text("A checkpoint with a file such as this one is never removed.\n", encoding="utf-8")

    def save(
        self,
        step: int,
        workers: Mapping[str, Any],
        state: Any,
        *,
        score: float | None = None,
        setting: str | None = None,
        prune: bool = True,
        wait: bool = True,
    ) -> Path:
        """Write a checkpoint, and with `prune` remove those that need not stay.

        Args:
            score: One that is not finite counts as none.
            setting: Names how the score was measured. Only scores of one setting are compared.
            wait: If false, return once the workers have their snapshots. The checkpoint appears when it is written.
        """
        self.wait()
        whole, damaged, _ = self._scan()
        if step < (first := whole[-1].step + 1 if whole else 0):
            raise InputError(f"step={step} must be at least {first}, to be the latest in {self.folder}.")
        if bad := [name for name in workers if not name.isidentifier()]:
            raise InputError(f"A worker's name becomes a folder's, so {bad[0]!r} must be an identifier.")
        _check_json(state)
        score = float(score) if score is not None and math.isfinite(score) else None
        record = {"format": _FORMAT, "workers": sorted(workers), "state": deepcopy(state)}
        record |= {"score": score, "setting": setting}
        path, ended = self.folder / f"step-{step:06d}", threading.Event()
        with ExitStack() as folder:
            staging = folder.enter_context(self._writing(path))
            with ExitStack() as begun:  # if one worker refuses, the others finish before their folder goes
                for name, worker in workers.items():
                    if wait:
                        worker.save_checkpoint(staging / name)
                    else:
                        worker.save_checkpoint(staging / name, wait=False)
                        begun.callback(worker.wait_for_checkpoint)
                begun.pop_all()
            displaced = path if step in damaged else None
            publish = partial(self._publish, folder.pop_all(), staging, record, ended, displaced, prune)
        if wait:
            ended.set()
            publish()
        else:
            # The interpreter waits for it, so a program that ends once its workers have shut down keeps the checkpoint.
            self._background = _Writing(list(workers.values()), ended, in_background(publish, daemon=False))
        return path

    def is_saving(self) -> bool:
        """Whether a save with `wait=False` has yet to appear. If not, `wait` returns at once."""
        return self._background is not None and not self._background.outcome.done()

    def wait(self) -> None:
        """Wait until the last save is whole, or raise its error. `save`, `latest` and `best` do this first."""
        writing, self._background = self._background, None
        if not writing:
            return
        try:
            with ExitStack() as waits:
                waits.callback(writing.outcome.exception)
                waits.callback(writing.ended.set)
                for worker in writing.workers:
                    waits.callback(worker.wait_for_checkpoint)
        except WorkerError:
            if writing.outcome.exception():  # otherwise the rank was lost after it had written its part
                raise
        writing.outcome.result()

    def _publish(
        self,
        folder: ExitStack,
        staging: Path,
        record: dict[str, Any],
        ended: threading.Event,
        displaced: Path | None,
        prune: bool,
    ) -> None:
        """A worker's part appears whole. So this need not call the workers, which another thread is using."""
        with folder:
            while True:
                is_over = ended.is_set() or not threading.main_thread().is_alive()
                # A listing, since NFS would remember that a name was missing.
                if not (missing := set(record["workers"]).difference(os.listdir(staging))):
                    break
                if is_over:
                    raise InputError(
                        f"The {min(missing)}'s ranks see another {self.folder}. Save to a shared file system."
                    )
                ended.wait(_POLL_SECONDS)
            sizes = {file.relative_to(staging).as_posix(): file.stat().st_size for file in staging.glob("*/*")}
            (staging / _RECORD).write_text(json.dumps(record | {"files": sizes}, indent=1), encoding="utf-8")
            sync_to_disk(staging / _RECORD)
            if displaced:
                _set_aside(displaced)
        if prune:
            self._prune()

    def _best_by_setting(self, checkpoints: list[Saved]) -> dict[str | None, Saved]:
        scored = [saved for saved in checkpoints if saved.score is not None]
        ranked = sorted(scored, key=lambda saved: (self._sign * (saved.score or 0), -saved.step))
        return {saved.setting: saved for saved in ranked}

    def _prune(self) -> None:
        whole = self._scan().whole
        best = {saved.step for saved in self._best_by_setting(whole).values()}
        for old in whole[: -self._keep_last]:
            with suppress(OSError):  # the next save tries again
                if old.step not in best and not old.path.is_symlink() and _is_all_ours(old):
                    with staging_folder(self.folder, _PARTIAL) as trash:  # so that a kill leaves no half of it in view
                        old.path.rename(trash / old.path.name)

    @contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        try:
            with atomic_folder(path, _PARTIAL) as staging:
                yield staging
        except OSError as error:
            raise InputError(f"A checkpoint could not be written in {self.folder}: {error}") from error

    def _scan(self) -> _Found:
        try:
            names = os.listdir(self.folder)  # glob would take a folder that it cannot read for an empty one
        except FileNotFoundError:
            names = []
        except OSError as error:
            raise InputError(f"The checkpoints cannot be listed: {error}") from error
        found = _Found([], {}, {})
        for step, name in sorted((int(name[5:]), name) for name in names if re.fullmatch(r"step-\d+", name)):
            path = self.folder / name
            try:
                found.whole.append(_read(path, step))
            except InputError:
                raise
            except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
                found.damaged[step] = f"{path} is damaged: {error}."
            except OSError as error:
                found.unreadable[step] = f"{path} cannot be read just now, and is left as it is: {error}"
        return found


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
    given = {name: record[name] for name in ("workers", "state", "score")}
    return Saved(path=path, step=step, setting=record.get("setting"), **given)


def _is_all_ours(saved: Saved) -> bool:
    """Hidden files do not count, since file systems and file browsers leave them."""
    ours = {_RECORD, *saved.workers, *json.loads((saved.path / _RECORD).read_bytes())["files"]}
    inner = [f"{worker}/{name}" for worker in saved.workers for name in os.listdir(saved.path / worker)]
    return all(name in ours or Path(name).name.startswith(".") for name in (*os.listdir(saved.path), *inner))


def _set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))


def _check_json(state: Any) -> None:
    try:
        unchanged = json.loads(json.dumps(state, allow_nan=False)) == state
    except (TypeError, ValueError) as error:
        raise InputError(f"The trainer's state cannot be written as JSON: {error}") from error
    if not unchanged:
        raise InputError("JSON would change the trainer's state. Use lists for tuples, and strings for keys.")
