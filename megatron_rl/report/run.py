"""Read a run's logs while it may still be writing them. Nothing here takes the folder's lock, or changes a file."""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from megatron_rl.errors import InputError

_FORMAT_VERSION = 1
_SAMPLED_STEPS, _BLOCK = 12, 1 << 16
_LARGEST = 1e100  # beyond it a value counts as not finite, so that no sum or range of values overflows


@dataclass
class Step:
    """Attributes:
    metrics: NaN where the log has no finite number.
    """

    number: int
    phase: str
    metrics: dict[str, float]


@dataclass
class Run:
    """Attributes:
    samples: Some lines of samples.jsonl, from the first to the last.
    warnings: What had to be left out.
    written_at: When the last step ended.
    """

    name: str
    written_at: float
    steps: list[Step] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_run(folder: Path) -> Run:
    if not (metrics := folder / "metrics.jsonl").is_file():
        raise InputError(f"There is no {metrics}. Give the output_dir of a run that has finished a step.")
    run = Run(folder.resolve().name, metrics.stat().st_mtime)
    _read_steps(metrics, run)
    if (samples := folder / "samples.jsonl").exists():
        _read_samples(samples, run)
    return run


def _parse(text: bytes, path: Path) -> dict[str, Any] | None:
    """Return None for what is not a line of these logs."""
    try:
        line = json.loads(text)
        if not (type(line["step"]) is int and 0 <= line["step"] < 2**53):
            return None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if (version := line.get("version", _FORMAT_VERSION)) != _FORMAT_VERSION:
        raise InputError(f"{path} has version {version!r:.20}, and this release reads {_FORMAT_VERSION}. Upgrade it.")
    return line


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def _read_steps(path: Path, run: Run) -> None:
    steps: dict[int, Step] = {}
    damaged, repeated = [], []
    with path.open("rb") as file:
        for at, text in enumerate(file, 1):
            if (line := _parse(text, path)) is None:
                if text.strip() and text.endswith(b"\n"):  # or it is being written, or the run was killed in it
                    damaged.append(at)
                continue
            number, phase = line.pop("step"), str(line.pop("phase", "rl"))
            metrics = {name: _number(value) for name, value in line.items()}
            if number in steps and phase == "eval":  # a resumed run has made up for this step's evaluation
                earlier, phase = steps[number].metrics, steps[number].phase
                times = {name: earlier.get(name, 0) + metrics[name] for name in metrics if name.startswith("time/")}
                metrics = earlier | metrics | times
            elif number in steps:
                repeated.append(at)
            steps[number] = Step(number, phase, metrics)
    if not steps:
        raise InputError(f"{path} has no whole line of metrics: a JSON object in UTF-8 with an integer step.")
    run.steps = [steps[number] for number in sorted(steps)]
    if damaged:
        run.warnings.append(f"{path.name}, {_lines(damaged)}: not a line of metrics, and left out.")
    if repeated:
        run.warnings.append(f"{path.name}, {_lines(repeated)}: a step comes again, and its last line is shown.")


def _lines(numbers: list[int]) -> str:
    return f"line {numbers[0]}" + (f" and {len(numbers) - 1} more" if numbers[1:] else "")


def _read_samples(path: Path, run: Run) -> None:
    """Read the lines at evenly spaced bytes, and nothing else of a file that may have gigabytes."""
    found: dict[int, dict[str, Any] | None] = {}
    with path.open("rb") as file:
        end = size = file.seek(0, os.SEEK_END)
        file.seek(last := _line_start(file, end))
        if _parse(file.readline(), path) is None:  # it is being written, or the run was killed in it
            end = last
        for part in range(_SAMPLED_STEPS if end else 0):
            file.seek(start := _line_start(file, (end - 1) * part // (_SAMPLED_STEPS - 1)))
            if start not in found and (text := file.readline()).strip():
                found[start] = _parse(text, path)
    usable = [one for one in found.values() if one and all(type(one.get(key)) is dict for key in ("best", "worst"))]
    run.samples = sorted(usable, key=lambda line: line["step"])
    if len(usable) < len(found) or (size and not end):
        run.warnings.append(f"{path.name} has lines that are not samples, and those are left out.")


def _line_start(file: BinaryIO, offset: int) -> int:
    while offset:
        file.seek(start := max(offset - _BLOCK, 0))
        if (at := file.read(offset - start).rfind(b"\n")) >= 0:
            return start + at + 1
        offset = start
    return 0
