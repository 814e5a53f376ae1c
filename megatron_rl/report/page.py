"""The page: curves, each step's time, and samples. It has no script, and refers to no other file."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.errors import InputError
from megatron_rl.report.charts import Columns, Series, curves, stacked_seconds, swatch
from megatron_rl.report.markup import number, plural, text, time_span
from megatron_rl.report.phases import is_asynchronous, phase_seconds
from megatron_rl.report.run import Run, read_run
from megatron_rl.report.style import STYLE
from megatron_rl.terminal import without_passwords

_START = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="megatron-rl">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_CHARACTERS = 20_000
_KINDS = {"sft": "supervised step", "rl": "RL step", "dpo": "preference step"}
_PHASE_COLOURS = {"Waiting for a replica": 12, "Weight update": 3, "Offloading": 8, "Generation": 0, "Rewards": 5}
_PHASE_COLOURS |= {"Waiting for rollouts": 10, "Scoring": 6, "Critic": 9, "Training": 1, "Evaluation": 2, "Saving": 4}
_PHASE_COLOURS |= {"Profile": 7, "Other": 11}


class _Chart(NamedTuple):
    """`metrics` has each curve's label, by its key. The first one is drawn for each held-out set too."""

    title: str
    metrics: Mapping[str, str]
    logarithmic: bool = False


_GAPS = {"logprob_gap/mean": "mean", "logprob_gap/max": "max", "logprob_gap/fresh_mean": "mean of fresh samples"}
_LEARNING = (
    _Chart("Reward", {"reward/mean": "training"}),
    _Chart("Divergence from the teacher", {"divergence": "training"}),
    _Chart("Accuracy on pairs", {"accuracy": "training"}),
    _Chart("Response length in tokens", {"response/mean_tokens": "training"}),
    _Chart("Entropy", {"entropy": "training"}),
    _Chart("Train-inference gap in log-probs", _GAPS, logarithmic=True),
    _Chart("Loss", {"loss": "training", "critic/loss": "critic"}),
    _Chart("Gradient norm", {"grad_norm": "policy", "critic/grad_norm": "critic"}, logarithmic=True),
    _Chart("KL to the reference", {"kl": "in the loss", "reward/kl": "in the reward"}),
    _Chart("Fraction of responses cut off", {"response/cut_off_fraction": "training"}),
)
_SPEED = (
    _Chart(
        "Tokens per second",
        {"perf/generated_tokens_per_second": "generation", "perf/computed_tokens_per_second": "training"},
    ),
    _Chart("Model FLOPs utilization", {"perf/mfu": "training"}),
)
_ASYNCHRONOUS = (
    _Chart("Seconds in the background", {"time/generate": "generation", "time/reward": "rewards"}),
    _Chart("Staleness in optimizer steps", {"rollout/mean_staleness": "mean", "rollout/staleness": "max"}),
)


def write_report(folder: Path, path: Path) -> list[str]:
    """Return the warnings, which the page shows too."""
    run = read_run(folder)
    if path.is_file():
        with path.open("rb") as file:
            if not _START.encode().startswith(file.read(len(_START))):
                raise InputError(f"{path} exists, and is not a report. Choose another file with --output.")
    path.write_bytes(_page(run).encode())
    return run.warnings


def _page(run: Run) -> str:
    columns = Columns(run.steps)
    kinds = Counter(step.phase for step in run.steps if step.phase != "eval")
    steps = ", ".join(plural(count, _KINDS.get(kind, f"{kind} step")) for kind, count in kinds.items())
    written = datetime.fromtimestamp(run.written_at).astimezone()
    warnings = "".join(f'<p class="fault">{text(warning)}</p>' for warning in run.warnings)
    means = f"Each point is the mean of {columns.width:,} steps, and the band is their range. " * (columns.width > 1)
    return f"""{_START}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{text(run.name)}: megatron-rl report</title><style>{STYLE}</style></head><body>
<header><h1>{text(run.name)}</h1>
<p>{text(steps or "An evaluation")}, last logged on {written:%Y-%m-%d at %H:%M %Z}.</p>{warnings}</header>
<section><h2>Curves</h2><p>Every chart is over the steps, and its legend gives the latest values.
{means}Point at a chart to read the others.</p>
{_charts(_LEARNING, run, columns)}</section>
{_time(run, columns)}
{_samples(run)}
</body></html>
"""


def _charts(charts: tuple[_Chart, ...], run: Run, columns: Columns) -> str:
    logged, figures = dict.fromkeys(name for step in run.steps for name in step.metrics), ""
    for title, metrics, logarithmic in charts:
        pattern, labels = f"eval/(?:(.+)/)?{re.escape(next(iter(metrics)))}", dict(metrics)
        for found in filter(None, (re.fullmatch(pattern, name) for name in logged)):
            if "reward/extra" not in found[0]:  # a reward's component may have any name
                parts = found[1].split("/") if found[1] else []
                labels[found[0]] = " ".join(
                    ["held-out", *("(seen prompts)" if one == "seen" else one for one in parts)]
                )
        series = [
            Series(labels[name], at % 11, {one.number: one.metrics[name] for one in run.steps if name in one.metrics})
            for at, name in enumerate(name for name in labels if name in logged)
        ]
        figures += curves(title, series, columns, logarithmic=logarithmic) if series else ""
    return f'<div class="charts">{figures}</div>'


def _time(run: Run, columns: Columns) -> str:
    steps = {step.number: phase_seconds(step) for step in run.steps}
    every = (
        Series(name, _PHASE_COLOURS[name], {at: own[name] for at, own in steps.items()})
        for name in steps[run.steps[0].number]
    )
    if not (series := [one for one in every if any(one.values.values())]):
        return ""
    totals = [sum(one.values.values()) for one in series]
    whole, count = sum(totals), max(sum(step.phase != "eval" for step in run.steps), 1)
    rows = "".join(
        f"<tr><th>{swatch(one.colour)}{one.label}</th>{_time_cells(total, count, whole)}</tr>"
        for one, total in zip(series, totals, strict=True)
    )
    slowest, own = max(steps.items(), key=lambda item: sum(item[1].values()))
    longest = max(own, key=own.__getitem__)
    overlaps = any(map(is_asynchronous, run.steps))
    return f"""<section><h2>Time</h2>
<p>The slowest step was step {slowest:,}, with {time_span(sum(own.values()))}.
Its longest phase was {longest.lower()}, with {time_span(own[longest])}.
{"Generation and rewards ran in the background, so the bars show only the wait for them." * overlaps}
{f"Each bar is the mean of {columns.width:,} steps." * (columns.width > 1)}</p>
<div class="time">{stacked_seconds(series, columns)}
<table><thead><tr><th>Phase</th><th>Per step</th><th>Total</th><th>Share</th></tr></thead><tbody>{rows}</tbody>
<tfoot><tr><th>All</th>{_time_cells(whole, count, whole)}</tr></tfoot></table></div>
{_charts(_SPEED + _ASYNCHRONOUS * overlaps, run, columns)}</section>"""


def _time_cells(seconds: float, steps: int, whole: float) -> str:
    return f"<td>{time_span(seconds / steps)}</td><td>{time_span(seconds)}</td><td>{seconds / whole:.1%}</td>"


def _samples(run: Run) -> str:
    if not run.samples:
        return ""
    steps = "".join(
        f"<details{' open' * (line is run.samples[-1])}><summary><b>Step {line['step']:,}</b> "
        f"<span>rewards from {_reward(line['worst'])} to {_reward(line['best'])}</span></summary>"
        f'<div class="pair">{_sample("Best", line["best"])}{_sample("Worst", line["worst"])}</div></details>\n'
        for line in reversed(run.samples)
    )
    return f"""<section><h2>Samples</h2>
<p>These are the best and the worst response of {plural(len(run.samples), "step")} from across the run.
samples.jsonl has those of every step.</p>{steps}</section>"""


def _reward(sample: Mapping[str, Any]) -> str:
    return number(reward) if isinstance(reward := sample.get("reward"), float) else _excerpt(reward)


def _sample(title: str, sample: Mapping[str, Any]) -> str:
    parts = {"Prompt": _conversation(sample.get("prompt")), "Label": sample.get("label")}
    parts["Response"] = sample.get("response")
    # A browser drops the first line feed after <pre>, which must not be the text's own.
    blocks = (
        f'<h4>{name}</h4><pre dir="auto" class="{name.lower()}">\n{_excerpt(value)}</pre>'
        for name, value in parts.items()
        if value is not None
    )
    where = _excerpt(without_passwords(str(sample.get("where", ""))))
    return f"<article><h3>{title}, with reward {_reward(sample)}</h3><p>{where}</p>{''.join(blocks)}</article>"


def _conversation(prompt: Any) -> Any:
    """Return plain messages as text, and any other prompt as it is."""
    if isinstance(prompt, list) and all(type(one) is dict and one.keys() == {"role", "content"} for one in prompt):
        return "\n\n".join(f"{one['role']}: {_plain(one['content'])}" for one in prompt)
    return prompt


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=1)


def _excerpt(value: Any) -> str:
    """Keep both ends of a long text: a response's answer is at its end."""
    whole, half = _plain(value).replace("\r\n", "\n"), _MOST_CHARACTERS // 2
    if (left_out := len(whole) - _MOST_CHARACTERS) <= 0:
        return text(whole)
    return f"{text(whole[:half])}<mark>{plural(left_out, 'character')} left out</mark>{text(whole[-half:])}"
