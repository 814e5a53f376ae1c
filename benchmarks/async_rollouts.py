"""Time the trainer on episodes with a slow tail, with synchronous and with asynchronous rollouts.

The server, the trainer and its Ray worker are real, and the model is tiny. The tail is simulated: each episode calls a
tool between its two turns, which sleeps 1 s, or 10 s in a seeded 1 call of 16. The same episodes are slow in both runs.
A run is timed from the start of its first episode to the end of its last step.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

from megatron_rl import Sample
from megatron_rl.compat.ray import loopback_ray
from megatron_rl.rollout import Episode
from megatron_rl.trainer import Task
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.loop import train
from tests.support.models import save_model
from tests.support.runs import read_metrics, save_tokenizer

STEPS, PROMPTS, GROUP = 20, 4, 4
TARGET = 2.5
_started: list[float] = []


def tool_seconds(seed: int) -> list[list[float]]:
    """Return how long the tool sleeps in each episode of each prompt."""
    seconds = [1.0 if call % 16 else 10.0 for call in range(STEPS * PROMPTS * GROUP)]
    random.Random(seed).shuffle(seconds)
    return [seconds[start : start + GROUP] for start in range(0, len(seconds), GROUP)]


async def rollout(episode: Episode, task: Task) -> Sample:
    _started.append(time.time())
    seconds = task.row["seconds"].pop()  # a group's episodes share their row
    await episode.generate(max_new_tokens=4, stop_token_ids=[])
    await asyncio.sleep(seconds)
    episode.observe([5, 6])
    answer = await episode.generate(max_new_tokens=4, stop_token_ids=[])
    return episode.sample(reward=fmean(token % 2 for token in answer.tokens), tool_seconds=seconds)


def measure(folder: Path, python: str, staleness: int) -> float:
    output = folder / f"staleness-{staleness}"
    options = {"prompts_per_step": PROMPTS, "samples_per_prompt": GROUP, "max_new_tokens": 16}
    options |= {"function": f"{__name__}:rollout", "max_staleness": staleness}
    config = {
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": {"path": str(folder / "prompts.jsonl")},
        "rollout": options | {"sglang": {"python": python, "flags": {"skip_tokenizer_init": True}}},
        "optimizer": {"lr": 1e-3},
    }
    _started.clear()
    train(RunConfig(**config, device="cpu", steps=STEPS, output_dir=output))
    seconds, lines = (output / "metrics.jsonl").stat().st_mtime - _started[0], read_metrics(output)
    assert (len(lines), len(_started)) == (STEPS, STEPS * PROMPTS * GROUP)
    assert max(line["rollout/staleness"] for line in lines) <= staleness
    print(f"Mean staleness: {fmean(line['rollout/mean_staleness'] for line in lines):.1f} steps")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter that has SGLang")
    parser.add_argument("--staleness", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0, help="for which episodes are slow")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, loopback_ray():
        folder = Path(name)
        save_tokenizer(save_model(folder / "model", "llama"))
        rows = [{"prompt": f"say {at % 20}", "seconds": one} for at, one in enumerate(tool_seconds(options.seed))]
        (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        in_turn, overlapped = (measure(folder, options.python, staleness) for staleness in (0, options.staleness))
    print(f"\n{STEPS} steps of {PROMPTS * GROUP} episodes, with a simulated tail")
    print(f"max_staleness=0: {in_turn:.1f} s\nmax_staleness={options.staleness}: {overlapped:.1f} s")
    print(f"speed-up: {in_turn / overlapped:.2f}x, against a target of {TARGET}x")


if __name__ == "__main__":
    main()
