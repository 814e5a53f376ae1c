"""From rows of the prompt file to samples. Token ids go from the engine to the trainer untouched."""

import math
import random
from collections.abc import Sequence
from numbers import Real
from typing import Any

from megatron_rl import InputError, Sample
from megatron_rl.rollout import Completion, EmbeddedEngine, Episode, SGLangEngine
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile, Row
from megatron_rl.trainer.episodes import RolloutFunction, Task
from megatron_rl.trainer.plugins import find
from megatron_rl.trainer.rewards import REWARDS, Attempt, label_number, last_number


class Sampler:
    def __init__(self, config: RunConfig, data: PromptFile) -> None:
        from transformers import AutoTokenizer

        self._config, self._data, self._random = config, data, random.Random(config.seed)
        name = config.reward.name
        if name == "auto":
            name = "last_number" if data.label_key and config.steps else "none"
        self.reward = find("reward.name", name, REWARDS)
        if self.reward is last_number and (bad := [row for row in data.rows if label_number(row.label) is None]):
            raise InputError(
                f"{bad[0].where}: the reward last_number needs a number as the label, not {bad[0].label!r:.60}. "
                "Set data.label_key, or set reward.name to none or to your own function."
            )
        self._function = RolloutFunction(config.rollout.function) if config.rollout.function else None
        self._tokenizer = AutoTokenizer.from_pretrained(config.model.path)
        self._start(data.rows[0], 0, config.rollout.max_new_tokens)

    def ready_made(self, row: Row, group: int = 0) -> Sample:
        """Return the row's own response, ended by the tokenizer's end-of-sequence token."""
        response = self._tokenizer(row.response, add_special_tokens=False)["input_ids"]
        response += [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        return self._start(row, group, len(response)).replace(response=response)

    def sample(self, engine: EmbeddedEngine | SGLangEngine, rows: Sequence[Row]) -> list[Sample]:
        """Each draw of a row is a group. A sampled response's `extra` has whether it `stopped`, and any `reward`."""
        rollout = self._config.rollout
        sampled = [group for group in range(len(rows)) if self._random.random() < rollout.on_policy_fraction]
        starts = {group: self._start(rows[group], group, rollout.max_new_tokens) for group in sampled}
        samples = [self.ready_made(row, group) for group, row in enumerate(rows) if group not in sampled]
        for group, drawn in self._draw(engine, starts, rows):
            samples.append(self._finish(drawn, starts[group], rows[group]))
        return samples

    def _draw(
        self, engine: EmbeddedEngine | SGLangEngine, starts: dict[int, Sample], rows: Sequence[Row]
    ) -> list[tuple[int, Sample]]:
        rollout, prompts = self._config.rollout, {group: start.prompt.tolist() for group, start in starts.items()}
        options: dict[str, Any] = {
            "max_new_tokens": rollout.max_new_tokens,
            "temperature": self._config.temperature,
            "stop_token_ids": sorted({*engine.stop_token_ids, self._tokenizer.eos_token_id} - {None}),
            "return_routes": rollout.replay_routes,
        }
        if self._function is not None:
            groups = [group for group in starts for _ in range(rollout.samples_per_prompt)]
            episodes = [Episode(engine, prompts[group], group=group, **options) for group in groups]
            tasks = [Task(label=rows[at].label, row=rows[at].columns, tokenizer=self._tokenizer) for at in groups]
            results = self._function.run(list(zip(episodes, tasks, strict=True)))
            return [(group, sample) for group, found in zip(groups, results, strict=True) for sample in found]
        replies = engine.generate(list(prompts.values()), samples_per_prompt=rollout.samples_per_prompt, **options)
        return [
            (group, _as_sample(prompts[group], completion))
            for group, completions in zip(starts, replies, strict=True)
            for completion in completions
        ]

    def _start(self, row: Row, group: int, response_tokens: int) -> Sample:
        """Return a sample with no response yet."""
        prompt = self._data.encode(row.prompt, self._tokenizer)
        teacher_prompt = self._data.encode(row.teacher_prompt, self._tokenizer) if row.teacher_prompt else None
        longest = max(len(prompt), len(teacher_prompt or ()))
        if longest + response_tokens > (budget := self._config.packing.max_tokens * self._config.parallel.cp):
            raise InputError(
                f"{row.where}: {longest} prompt tokens and up to {response_tokens} response tokens are over the "
                f"budget of {budget}. Raise packing.max_tokens."
            )
        return Sample(prompt=prompt, response=[], teacher_prompt=teacher_prompt, group=group)

    def _finish(self, drawn: Sample, start: Sample, row: Row) -> Sample:
        extra = {"stopped": True, "sft_weight": 0.0, **drawn.extra}  # GKD's supervised term is for ready-made ones
        if "reward" not in extra and self.reward is not None:
            text = self._tokenizer.decode(drawn.response[drawn.trained].tolist(), skip_special_tokens=True)
            extra["reward"] = self.reward(
                Attempt(text=text, stopped=extra["stopped"], label=row.label, row=row.columns)
            )
        if "reward" in extra:
            if not isinstance(reward := extra["reward"], Real) or not math.isfinite(reward):
                raise InputError(f"{row.where}: the reward {self._config.reward.name} gave {reward!r}, not a number.")
            extra["reward"] = float(reward)
        return drawn.replace(teacher_prompt=start.teacher_prompt, group=start.group, extra=extra)


def _as_sample(prompt: list[int], completion: Completion) -> Sample:
    return Sample(
        prompt=prompt,
        response=completion.tokens,
        rollout_logprobs=completion.logprobs,
        weight_version=completion.weight_version,
        routed_experts=completion.routed_experts,
        extra={"stopped": completion.stop_reason == "stop"},
    )
