"""A step's wall time, divided into phases that do not overlap and that add up to it."""

import math

from megatron_rl.report.run import Step


def is_asynchronous(step: Step) -> bool:
    return "time/wait" in step.metrics


def phase_seconds(step: Step) -> dict[str, float]:
    def seconds(name: str) -> float:
        return max(value, 0.0) if math.isfinite(value := step.metrics.get(name, 0.0)) else 0.0

    in_turn = not is_asynchronous(step)  # or generation and rewards run beside all the other phases
    scoring, critic = seconds("time/train/scoring"), seconds("time/train/critic")
    update = "time/sync" if "time/sync" in step.metrics else "sync/seconds"  # earlier releases logged only the second
    found = {
        "Waiting for a replica": seconds("time/relaunch"),
        "Weight update": seconds(update),
        "Offloading": seconds("time/offload"),
        "Generation": seconds("time/generate") * in_turn,
        "Rewards": seconds("time/reward") * in_turn,
        "Waiting for rollouts": seconds("time/wait"),
        "Scoring": scoring,
        "Critic": critic,
        "Training": max(seconds("time/train") - scoring - critic, 0.0),
        "Evaluation": seconds("time/eval"),
        "Saving": seconds("time/save"),
        "Profile": seconds("time/profile"),
    }
    return found | {"Other": max(seconds("time/step") - sum(found.values()), 0.0)}
