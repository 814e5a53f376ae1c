"""The reward on held-out prompts. Every evaluation samples all of them, and none is trained on."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from megatron_rl import InputError
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.rollouts import Rollouts
from megatron_rl.trainer.sampler import Sampler


class Evaluation:
    def __init__(self, config: RunConfig, training: PromptFile, cleanup: ExitStack, say: Callable[[str], None]) -> None:
        assert config.eval
        options, self._say = config.eval, say
        self._every, self._last = options.every, config.total_steps
        data = PromptFile(options.data_config(config.data), reward=config.reward.name)
        changes = {"samples_per_prompt": options.samples_per_prompt, "on_policy_fraction": 1.0, "replay_routes": False}
        rollout, temperature = config.rollout.model_copy(update=changes), options.temperature or config.temperature
        config = config.model_copy(update={"rollout": rollout, "temperature": temperature})
        self._sampler = Sampler(config, data, cleanup, held_out=True)
        if not self._sampler.has_reward:
            raise InputError("The eval section needs a reward. Give its rows labels, or set reward.name.")
        self._rows = dict(enumerate(row for row in data.rows if data.fits(row, self._sampler.tokenizer)))
        self._counts = {"data/rows": len(self._rows), "data/dropped": sum(data.dropped.values())}
        say(f"Held out: {data}")
        if config.total_steps and (shared := training.shared_prompts(data)):
            say(f"Warning: {shared} of the held-out prompts are in the training data too.")

    def is_due(self, step: int) -> bool:
        return step == self._last or (self._every is not None and step % self._every == 0)

    def run(self, rollouts: Rollouts) -> dict[str, float]:
        started = time.perf_counter()
        with rollouts.aside() as engine:
            batch = self._sampler.sample(engine, self._rows)
        for warning in batch.warnings:
            self._say(f"Warning, in the evaluation: {warning}")
        if any("reward" not in sample.extra for sample in batch.samples):
            raise InputError("A held-out sample has no reward. Set reward.name, or return episode.sample(reward=...).")
        found = {name: value for name, value in batch.metrics.items() if name.startswith(("reward/", "response/"))}
        del found["response/ready_made_fraction"]
        named = {f"eval/{name}": value for name, value in (found | self._counts).items()}
        return named | {"time/eval": time.perf_counter() - started}
