"""The reward on held-out prompts. Every evaluation samples all of them, and none is trained on.

Nothing but the model can raise the score: prompts that the run trains on are scored apart, and a failure scores lowest.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from megatron_rl import InputError
from megatron_rl.trainer.batch import means
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.episodes import RolloutFunction
from megatron_rl.trainer.rollouts import Rollouts
from megatron_rl.trainer.sampler import Sampler


class Evaluation:
    """Attributes:
    setting: Changes with anything that makes two evaluations' scores incomparable.
    """

    def __init__(
        self,
        config: RunConfig,
        training: PromptFile,
        function: RolloutFunction | None,
        cleanup: ExitStack,
        say: Callable[[str], None],
    ) -> None:
        assert config.eval
        options, self._say = config.eval, say
        self._every, self._last = options.every, config.total_steps
        data_config = options.data_config(config.data)
        self._data = data = PromptFile(data_config, reward=config.reward.name, held_out=True)
        changes = {"samples_per_prompt": options.samples_per_prompt, "on_policy_fraction": 1.0, "replay_routes": False}
        rollout, temperature = config.rollout.model_copy(update=changes), options.temperature or config.temperature
        config = config.model_copy(update={"rollout": rollout, "temperature": temperature})
        self._sampler = Sampler(config, data, function, cleanup, held_out=True)
        if not self._sampler.has_reward:
            raise InputError("The eval section needs a reward. Give its rows labels, or set reward.name.")
        self._rows = dict(enumerate(data.rows))
        self._seen = {at for at, row in self._rows.items() if config.total_steps and training.has_prompt(row)}
        say(f"Held out: {data}")
        if len(self._seen) == len(self._rows) and config.checkpoint and config.checkpoint.keep_best:
            raise InputError("checkpoint.keep_best has no score to go by: all of eval.data is in the training data.")
        if self._seen:
            say(f"{len(self._seen)} of the held-out prompts are in the training data too. They go under eval/seen/.")
        rows = data.fingerprint, data_config.model_dump(exclude={"path"}), sorted(self._seen)
        drawing = temperature, rollout.samples_per_prompt, config.max_response_tokens, rollout.function
        self.setting = hashlib.sha256(repr((rows, drawing, config.reward.name)).encode()).hexdigest()[:16]

    def is_due(self, step: int) -> bool:
        return step == self._last or (self._every is not None and step % self._every == 0)

    def run(self, rollouts: Rollouts) -> dict[str, float]:
        started = time.perf_counter()
        with rollouts.aside() as engine:
            usable = {at: row for at, row in self._rows.items() if self._sampler.can_sample(row, engine)}
            if len(usable) < len(self._rows):
                self._rows = usable
                self._say(f"Held out: {self._data}")
            batch = self._sampler.sample(engine, self._rows)
        if any(response.samples and response.reward is None for response in batch.responses):
            raise InputError("A held-out sample has no reward. Set reward.name, or return episode.sample(reward=...).")
        lowest = min(0.0, *(response.reward or 0.0 for response in batch.responses))
        for warning in batch.warnings:
            self._say(f"Warning, in the evaluation, where a failure scores {lowest:g}: {warning}")
        scored = [one if one.samples else replace(one, reward=lowest) for one in batch.responses]
        found = {f"eval/{name}": value for name, value in batch.totals.items() if name.startswith("reward/")}
        for prefix, is_seen in (("eval", False), ("eval/seen", True)):
            part = [response for response in scored if (response.group in self._seen) == is_seen]
            found |= {f"{prefix}/{name}": value for name, value in means(part).items() if "ready_made" not in name}
            if part or not is_seen:
                found[f"{prefix}/data/rows"] = len({response.group for response in part})
        found["eval/data/dropped"] = sum(self._data.dropped.values())
        return found | {"time/eval": time.perf_counter() - started}
