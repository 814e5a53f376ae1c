"""A run's output folder: its config, metrics, samples and transcripts. Also the progress line, and the dashboards."""

import io
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from megatron_rl.disk import locked
from megatron_rl.errors import InputError
from megatron_rl.progress import Display, duration
from megatron_rl.terminal import printable, without_passwords
from megatron_rl.trainer.batch import Batch
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.monitors import Monitor, make_monitors
from megatron_rl.trainer.transcripts import Transcripts

FORMAT_VERSION = 1
_SHOWN = {
    "reward/mean": "reward",
    "divergence": "divergence",
    "loss": "loss",
    "accuracy": "accuracy",
    "critic/loss": "critic loss",
    "grad_norm": "grad norm",
    "logprob_gap/mean": "sampler gap",
}
_LINES = ("metrics.jsonl", "samples.jsonl")
_OUTPUTS = (*_LINES, "model", "adapter", "report.html")
# A folder of one of these names may be the user's own. It is a run's if it has such a file.
_MARKED = {"checkpoints": "step-*/trainer.json", "tensorboard": "events.out.*", "wandb": "run-id"}
_MARKED |= {"transcripts": "step-*.jsonl", "exports": "step-*/config.json", "profile": "step-*/rank-*.json.gz"}


class RunLog:
    """Holds the folder's lock until `close`.

    Args:
        source: The user's config file.
    """

    def __init__(self, config: RunConfig, *, source: Path | None = None) -> None:
        self._config, self._source, self.folder = config, source, config.output_dir.expanduser()
        self.model_folder, self.adapter_folder = self.folder / "model", self.folder / "adapter"
        self._step, self._steps = 0, config.total_steps
        self._first_step, self._started, self._last = 0, 0.0, 0.0
        self._monitors = make_monitors(config.log)
        self._transcripts = Transcripts(self.folder / "transcripts")
        self._open: list[Monitor] = []
        written = [(self.folder / name).resolve() for name in (*_OUTPUTS, *self._marked())]
        models = [part.path for part in (config.model, config.teacher, config.critic) if part]
        data = [config.data, *(one.data_config(config.data) for one in config.eval_sets.values())]
        for path in (source, config.lora, *models, *(path for one in data for path in one.paths)):
            read = isinstance(path, str | Path) and Path(path).expanduser().resolve()  # perhaps a glob
            if read and any(read.is_relative_to(one) or one.match(str(read)) for one in written):
                raise InputError(f"This run reads {path} and would also write there. Choose another output_dir.")
        self._lock = ExitStack()
        self._lock.enter_context(locked(self.folder, "output_dir"))
        self._display = self._lock.enter_context(closing(Display()))

    def start(self) -> None:
        """Begin a new run, moving an earlier one's files aside so that none is overwritten."""
        self._close_outputs()
        earlier = [name for name in (*self._marked(), *_OUTPUTS) if os.path.lexists(self.folder / name)]
        if earlier or self._config_has_changed():
            aside = _new_folder_aside(self.folder)
            for path in (*(self.folder / name for name in earlier), self._config_file()):
                if (
                    path.name in ("checkpoints", "transcripts", "exports") and path.is_symlink()
                ):  # the new ones belong on that disk too
                    inside = _new_folder_aside(path)
                    for step in list(path.glob("step-*")):
                        step.rename(inside / step.name)
                    (aside / path.name).symlink_to(inside.resolve())
                elif os.path.lexists(path):
                    path.rename(aside / path.name)
            self.say(f"Moved an earlier run to {aside}.")
        self._begin(None)

    def resume(self, step: int) -> None:
        """Go on after `step`, in place of `start` or at any time since. Lines of later steps are removed."""
        self._close_outputs()
        logs, aside = [path for name in _LINES if (path := self.folder / name).exists()], None
        if self._config_has_changed():
            aside = _new_folder_aside(self.folder)
            for path in (self._config_file(), *logs):
                shutil.copy(path, aside)
            self.say(f"Copied the config and the logs from before this change to {aside}.")
        for path in logs:
            _cut_after(path, step)
        self._transcripts.cut_after(step, aside and aside / "transcripts")
        self._begin(step)

    def _marked(self) -> list[str]:
        return [name for name, mark in _MARKED.items() if any((self.folder / name).glob(mark))]

    def _config_text(self) -> str:
        YAML().dump(self._config.model_dump(mode="json"), text := io.StringIO())
        return text.getvalue()

    def _config_file(self) -> Path:
        """Return run.yaml, or another name if that file is the user's. Ours lists every option."""
        for number in itertools.count():
            path = self.folder / (f"run-{number}.yaml" if number else "run.yaml")
            if not os.path.lexists(path):
                break
            if path.is_file() and not path.is_symlink() and not (self._source and path.samefile(self._source)):
                keys = {line.partition(b":")[0] for line in path.read_bytes().splitlines()}
                if keys >= {b"version", b"families", b"updates_per_rollout", b"critic", b"sft", b"seed"}:
                    break
        return path

    def _config_has_changed(self) -> bool:
        return (path := self._config_file()).exists() and path.read_bytes() != self._config_text().encode()

    def _begin(self, resumed_step: int | None) -> None:
        self._config_file().write_bytes(self._config_text().encode())
        for monitor in self._monitors:
            monitor.start(self.folder, self._config.model_dump(mode="json"), resumed_step)
            self._open.append(monitor)
        self._step = self._first_step = resumed_step or 0
        self._started = self._last = time.monotonic()

    def _close_outputs(self) -> None:
        while self._open:
            self._open.pop().close()
        self._transcripts.finish()

    def close(self) -> None:
        with self._lock:
            self._close_outputs()

    def say(self, message: str) -> None:
        # A reader that has gone, as `tee` does on SIGTERM, must not cost the last save.
        with self._display.aside(), suppress(OSError):
            print(printable(without_passwords(message)), flush=True)

    def say_from_handler(self, message: str) -> None:
        """A signal may have come in the middle of `print`, which cannot be entered twice."""
        with suppress(OSError):
            os.write(2, f"{message}\n".encode())

    def write(self, phase: str, metrics: Mapping[str, float], *, advance: bool = True) -> None:
        """Write the next step's line. Without `advance`, the line has the last step's number, which is 0 at first."""
        self._step, now = self._step + advance, time.monotonic()
        step, metrics, self._last = self._step, {**metrics, "time/step": now - self._last}, now
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        self._append("metrics.jsonl", {"step": step, "phase": phase, **finite})
        for monitor in self._open:
            monitor.write(step, metrics)
        steps, elapsed = self._steps, now - self._started
        parts = [f"{phase} step {step:>{len(str(steps))}}/{steps}"]
        shown = _SHOWN | _held_out_labels(self._config, metrics)
        parts += [f"{label} {metrics[name]:.3g}" for name, label in shown.items() if name in metrics]
        if metrics.get("skipped_step"):
            parts.append("SKIPPED: the gradient is not finite")
        if done := step - self._first_step:
            parts.append(f"{duration(elapsed)}, about {duration(elapsed / done * (steps - step))} left")
        self.say(" | ".join(parts))

    def write_samples(self, batch: Batch) -> None:
        """Record the best and the worst of a step's attempts, and its transcripts, under the step last written."""
        self.write_transcripts(batch, self._step)
        scored = [
            {"reward": reward, "where": row.where, "prompt": row.prompt, "label": row.label, "response": text}
            for row, text, reward in ((one.row, one.text, one.reward) for one in batch.drawn)
            if reward is not None
        ]
        if not scored:
            return
        picks = {name: pick(scored, key=itemgetter("reward")) for name, pick in (("best", max), ("worst", min))}
        self._append("samples.jsonl", {"step": self._step, **picks})
        texts = {name: "\n".join(f"{key}: {value}" for key, value in pick.items()) for name, pick in picks.items()}
        for monitor in self._open:
            monitor.write_texts(self._step, texts)

    def write_transcripts(self, batch: Batch, step: int, *, held_out: str | None = None) -> None:
        """`held_out` names the evaluation set, if the batch is of one. The file is written in the background."""
        if self._config.log.transcripts:
            self._transcripts.write(batch, step, held_out)

    def wait_for_transcripts(self) -> None:
        """Before a checkpoint, after which no step is repeated. A failure to write is raised later, not here."""
        self._transcripts.wait()

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"version": FORMAT_VERSION, **line}, default=str) + "\n")


def _held_out_labels(config: RunConfig, metrics: Mapping[str, float]) -> dict[str, str]:
    """Each set shows its mean, and its pass@k for the largest k above 1."""
    labels = {}
    for name in config.eval_sets:
        prefix, title = (f"eval/{name}/", f"{name} ") if name else ("eval/", "")
        labels[f"{prefix}reward/mean"] = f"{name or 'held-out'} reward"
        labels |= {prefix + metric: f"{name or 'held-out'} {metric}" for metric in ("loss", "accuracy")}
        ks = [int(key.rpartition("@")[2]) for key in metrics if key.startswith(f"{prefix}pass@")]
        if (k := max(ks, default=1)) > 1:
            labels[f"{prefix}pass@{k}"] = f"{title}pass@{k}"
        labels[f"{prefix}seen/reward/mean"] = f"{title}reward on seen prompts"
    return labels


def _new_folder_aside(folder: Path) -> Path:
    aside = next(path for n in itertools.count(1) if not os.path.lexists(path := folder / f"earlier-{n}"))
    aside.mkdir()
    return aside


def _cut_after(path: Path, step: int) -> None:
    """Truncate in place, which needs no room on the disk. A last line that a crash cut short goes too."""
    with path.open("r+b") as file:
        size = 0
        for number, line in enumerate(file, 1):
            try:
                if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > step):
                    break
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path}, line {number} is not a line of this log. Remove it to resume.") from error
            size += len(line)
        file.truncate(size)
