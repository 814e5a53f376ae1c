"""From rows of the prompt file to samples. Token ids go from the engine to the trainer untouched."""

import random
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from megatron_rl import InputError, Sample
from megatron_rl.rollout import Completion, EmbeddedEngine, Episode, SGLangEngine
from megatron_rl.trainer.batch import Batch
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile, Row
from megatron_rl.trainer.episodes import RolloutFunction, Task
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.reward_script import checked
from megatron_rl.trainer.rewards import Attempt

Engine = EmbeddedEngine | SGLangEngine


class Sampler:
    """Starts the grader, which `cleanup` stops. Samples that are `held_out` need not fit in a micro-batch."""

    def __init__(self, config: RunConfig, data: PromptFile, cleanup: ExitStack, *, held_out: bool = False) -> None:
        from transformers import AutoTokenizer

        self._config, self._data, self._held_out = config, data, held_out
        self._grader = cleanup.enter_context(Grader(config.reward, has_labels=data.label_key is not None))
        self._function = RolloutFunction(config.rollout.function) if config.rollout.function else None
        self.has_reward = self._grader.name != "none" or self._function is not None
        self.tokenizer = AutoTokenizer.from_pretrained(config.model.path)
        self._random, self._draws = random.Random(config.seed), data.draws(config.seed, tokenizer=self.tokenizer)
        first = next(row for row in data.rows if data.fits(row, self.tokenizer))
        self._start(first, 0, config.rollout.max_new_tokens)

    def state(self) -> dict[str, Any]:
        return {"position": self._draws.position, "random": list(self._random.getstate()[1])}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._draws = self._data.draws(self._config.seed, state["position"], tokenizer=self.tokenizer)
        self._random.setstate((self._random.VERSION, tuple(state["random"]), None))

    def next_rows(self, count: int) -> list[Row]:
        return list(islice(self._draws, count))

    def rollout(self, engine: Engine) -> Batch:
        """Draw a step's groups, and up to `max_resamples` times put new prompts in the place of the uniform ones."""
        options = self._config.rollout
        batch = self.sample(engine, dict(enumerate(self.next_rows(options.prompts_per_step))))
        for _ in range(options.max_resamples):
            if groups := batch.uniform_groups():
                batch.replace(groups, self.sample(engine, dict(zip(groups, self.next_rows(len(groups)), strict=True))))
        return batch

    def ready_made(self, row: Row, group: int = 0) -> Sample:
        """Return the row's own response, ended by the tokenizer's end-of-sequence token."""
        response = self.tokenizer(row.response, add_special_tokens=False)["input_ids"]
        response += [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return self._start(row, group, len(response)).replace(response=response)

    def sample(self, engine: Engine, rows: Mapping[int, Row]) -> Batch:
        """`rows` has each group's. A sampled response's `extra` has whether it `stopped`, and any `reward`."""
        rollout, started = self._config.rollout, time.perf_counter()
        sampled = [group for group in rows if self._random.random() < rollout.on_policy_fraction]
        starts = {group: self._start(rows[group], group, rollout.max_new_tokens) for group in sampled}
        samples = [self.ready_made(row, group) for group, row in rows.items() if group not in starts]
        drawn = self._draw(engine, starts, rows)
        generated = time.perf_counter()
        texts = [
            self.tokenizer.decode(one.response[one.trained].tolist(), skip_special_tokens=True) for _, one in drawn
        ]
        # GKD's supervised term is for ready-made responses.
        extras = [{"stopped": True, "sft_weight": 0.0, **one.extra} for _, one in drawn]
        graded_rows = [rows[group] for group, _ in drawn]
        failures, warnings = self._grade(graded_rows, texts, extras)
        samples += [
            one.replace(teacher_prompt=starts[group].teacher_prompt, group=group, extra=extra)
            for (group, one), extra in zip(drawn, extras, strict=True)
            if extra.get("reward", 0.0) is not None
        ]
        totals = {"time/generate": generated - started, "time/reward": time.perf_counter() - generated, **failures}
        totals["tokens/generated"] = sum(int(one.trained.sum()) for _, one in drawn)
        graded = list(zip(graded_rows, texts, [extra.get("reward") for extra in extras], strict=True))
        return Batch(samples, graded, totals, warnings)

    def _grade(
        self, rows: Sequence[Row], texts: Sequence[str], extras: Sequence[dict[str, Any]]
    ) -> tuple[dict[str, float], list[str]]:
        """Give a `reward` to each extra that has none from the rollout function. It is None where grading failed."""
        for row, extra in zip(rows, extras, strict=True):
            if "reward" in extra:
                extra["reward"] = reward = checked(extra["reward"])
                if isinstance(reward, tuple):
                    raise InputError(f"{row.where}: as the reward, {self._config.rollout.function} {reward[1]}")
        if self._grader.name == "none":
            return {}, []
        open_ones = [at for at, extra in enumerate(extras) if "reward" not in extra]
        attempts = [
            Attempt(text=texts[at], stopped=extras[at]["stopped"], label=rows[at].label, row=rows[at].columns)
            for at in open_ones
        ]
        grades = self._grader.grade(attempts, [rows[at].where for at in open_ones])
        for at, score in zip(open_ones, grades.rewards, strict=True):
            extras[at]["reward"] = score
        return grades.metrics, [grades.warning] if grades.warning else []

    def _draw(self, engine: Engine, starts: dict[int, Sample], rows: Mapping[int, Row]) -> list[tuple[int, Sample]]:
        rollout, prompts = self._config.rollout, {group: start.prompt.tolist() for group, start in starts.items()}
        options: dict[str, Any] = {
            "max_new_tokens": rollout.max_new_tokens,
            "temperature": self._config.temperature,
            "stop_token_ids": sorted({*engine.stop_token_ids, self.tokenizer.eos_token_id} - {None}),
            "return_routes": rollout.replay_routes,
        }
        if self._function is not None:
            groups = [group for group in starts for _ in range(rollout.samples_per_prompt)]
            episodes = [Episode(engine, prompts[group], group=group, **options) for group in groups]
            tasks = [Task(label=rows[at].label, row=rows[at].columns, tokenizer=self.tokenizer) for at in groups]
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
        prompt = self._data.encode(row.prompt, self.tokenizer)
        teacher_prompt = self._data.encode(row.teacher_prompt, self.tokenizer) if row.teacher_prompt else None
        longest = max(len(prompt), len(teacher_prompt or ()))
        budget = self._config.packing.max_tokens * self._config.parallel.cp
        if longest + response_tokens > budget and not self._held_out:
            raise InputError(
                f"{row.where}: {longest} prompt tokens and up to {response_tokens} response tokens are over the "
                f"budget of {budget}. Raise packing.max_tokens."
            )
        return Sample(prompt=prompt, response=[], teacher_prompt=teacher_prompt, group=group)


def _as_sample(prompt: list[int], completion: Completion) -> Sample:
    return Sample(
        prompt=prompt,
        response=completion.tokens,
        rollout_logprobs=completion.logprobs,
        weight_version=completion.weight_version,
        routed_experts=completion.routed_experts,
        extra={"stopped": completion.stop_reason == "stop"},
    )
