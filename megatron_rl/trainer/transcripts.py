"""Every attempt of a step or of an evaluation, as a file of JSON lines.

A file appears whole or not at all. Threads decode and write while the run goes on, at most one step behind it.
"""

import json
import shutil
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from megatron_rl.background import in_background
from megatron_rl.disk import sync_to_disk
from megatron_rl.terminal import without_passwords
from megatron_rl.trainer.attempts import Turn
from megatron_rl.trainer.batch import Batch, Response
from megatron_rl.trainer.scores import plain

FORMAT_VERSION = 1
_Line = tuple[dict[str, Any], Callable[[], tuple[Turn, ...]]]


class Transcripts:
    def __init__(self, folder: Path) -> None:
        self._folder, self._step = folder, 0
        self._writing: list[Future[None]] = []

    def write(self, batch: Batch, step: int, held_out: str | None) -> None:
        if step != self._step:
            self.finish()
        self._step = step
        head = {"version": FORMAT_VERSION, "step": step, "phase": "rl" if held_out is None else "eval"}
        kept = set(map(id, batch.responses)) if held_out is None else set()
        # The thread gets no samples, whose routes it would keep in memory.
        lines = [
            ({**head, "set": held_out or None, **_fields(one, id(one) in kept)}, one.conversation)
            for one in batch.drawn
            if not one.is_ready_made
        ]
        suffix = "" if held_out is None else f"-eval-{held_out}" if held_out else "-eval"
        self._writing.append(in_background(_write, self._folder / f"step-{step:06}{suffix}.jsonl", lines))

    def wait(self) -> None:
        wait(self._writing)

    def finish(self) -> None:
        """Wait for the files that are being written, and raise if one failed."""
        self.wait()
        written, self._writing = self._writing, []
        for one in written:
            one.result()

    def cut_after(self, step: int, aside: Path | None) -> None:
        """Remove the files of later steps, or move them to `aside`."""
        for path in list(self._folder.glob("step-*.partial")):
            path.unlink()
        for path in list(self._folder.glob("step-*.jsonl")):
            if (number := path.stem.split("-")[1]).isdecimal() and int(number) > step:
                if aside:
                    aside.mkdir(exist_ok=True)
                    shutil.move(path, aside)
                else:
                    path.unlink()


def _write(path: Path, lines: list[_Line]) -> None:
    path.parent.mkdir(exist_ok=True)
    with (partial := path.with_suffix(".partial")).open("w", encoding="utf-8") as file:
        for fields, conversation in lines:
            data = {name: plain(value, for_json=True) for name, value in fields.items()}
            file.write(json.dumps(data | {"conversation": [vars(turn) for turn in conversation()]}) + "\n")
    sync_to_disk(partial)
    partial.replace(path)


def _fields(response: Response, is_kept: bool) -> dict[str, Any]:
    row, failure = response.row, None
    if response.failure:
        source, (kind, message) = "reward" if response.reward_failed else "episode", response.failure
        failure = {"source": source, "kind": kind, "message": without_passwords(message)}
    return {
        "group": response.group,
        "where": row.where,
        "row": row.columns,
        "label": row.label,
        "reward": response.reward,
        "extra": response.extra,
        "failure": failure,
        "trained": is_kept and bool(response.samples),
        "stopped": response.stopped,
        "weight_version": response.weight_version,
    }
