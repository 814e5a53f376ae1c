"""From rows of the prompt file to samples. Token ids go from the engine to the trainer untouched."""

import random
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any, cast

from megatron_rl import InputError, Sample, check_samples
from megatron_rl.bridges import Family, load_tokenizer, read_family
from megatron_rl.progress import doing
from megatron_rl.rollout import Completion, EmbeddedEngine, Episode, SGLangEngine, Truncation
from megatron_rl.sample import TOKEN_FIELDS
from megatron_rl.trainer.batch import Batch, Response
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile, Row
from megatron_rl.trainer.episodes import Job, RolloutFunction, Task
from megatron_rl.trainer.grading import Grading
from megatron_rl.trainer.prompt_queue import PromptQueue
from megatron_rl.trainer.reward_script import Failure

Engine = EmbeddedEngine | SGLangEngine


class Sampler:
    """Starts the grader, which `cleanup` stops.

    Args:
        held_out_from: The sampler of the training data, whose tokenizer and graders this one shares. Held-out samples
            need not fit in a micro-batch.
        truncation: For held-out samples.
    """

    def __init__(
        self,
        config: RunConfig,
        data: PromptFile,
        function: RolloutFunction | None,
        cleanup: ExitStack,
        *,
        held_out_from: "Sampler | None" = None,
        truncation: Truncation | None = None,
    ) -> None:
        shared, held_out = held_out_from, held_out_from is not None
        self._config, self._data, self.function, self._held_out = config, data, function, held_out
        self._truncation = truncation
        self.family: Family = shared.family if shared else read_family(config.model.path, "lm", config.backend)
        self.tokenizer: Any = shared.tokenizer if shared else load_tokenizer(config.model.path)
        self.shares_prefixes = config.packing.share_prefixes and self.family.shares_prefixes
        data.placeholders = self.family.placeholders
        self.grading: Grading = Grading(config, data, self.tokenizer, cleanup, shared.grading if shared else None)
        self.has_reward, self._end_tokens = self.grading.has_reward, data.end_token_ids(self.tokenizer)
        self._random, self.prompts = random.Random(config.seed), PromptQueue(data, config.seed, self.tokenizer)
        # `fits` raises if no row does, and that should come before the model loads.
        if config.sft and not held_out:
            any(map(self._can_imitate, data.rows))
        if config.steps and not held_out:
            any(map(self._can_pair if data.has_pairs else self.can_sample, data.rows))

    def state(self) -> dict[str, Any]:
        return self.prompts.state() | {"random": list(self._random.getstate()[1])}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.prompts.restore(state)
        self._random.setstate((self._random.VERSION, tuple(state["random"]), None))

    def replays(self, engine: Engine) -> bool:
        config = self._config
        return config.wants_routes and (config.rollout.replay_routes is True or engine.can_return_routes)

    def can_sample(self, row: Row, engine: Engine | None = None) -> bool:
        """Whether the prompt leaves room for a response. One that does not is counted as dropped."""
        rollout, limits = self._config.rollout, [engine.context_tokens - 1] if engine else []
        if not (self._held_out and rollout.max_new_tokens):
            limits.append(self._config.token_budget - (rollout.max_new_tokens or 1))
        fits = self._data.fits(row, self.tokenizer, min(limits))
        return fits and (rollout.on_policy_fraction == 1 or self._can_imitate(row))

    def _can_imitate(self, row: Row) -> bool:
        return self._data.fits(row, self.tokenizer, self._config.token_budget, with_response=True)

    def _can_pair(self, row: Row) -> bool:
        return self._data.pair_fits(row, self.tokenizer, self._config.token_budget, share=self.shares_prefixes)

    def demonstrations(self, count: int) -> list[Sample]:
        """Draw rows for the supervised phase."""
        return [one for _ in range(count) for one in self._ready_made(self.prompts.draw(self._can_imitate), 0).samples]

    def pairs(self) -> list[Sample]:
        """Draw a step's pairs, each as a group."""
        rows = enumerate(self.prompts.draw(self._can_pair) for _ in range(self._config.rollout.prompts_per_step))
        return [sample.replace(group=group) for group, row in rows for sample in self._data.pair(row, self.tokenizer)]

    def rollout(self, engine: Engine) -> Batch:
        """Draw a step's groups, and up to `max_resamples` times put new prompts in the place of the uniform ones."""
        fits, count = partial(self.can_sample, engine=engine), self._config.rollout.prompts_per_step
        batch = self.sample(engine, {group: self.prompts.draw(fits) for group in range(count)})
        for _ in range(self._config.rollout.max_resamples):
            if groups := batch.uniform_groups():
                batch.replace(groups, self.sample(engine, {group: self.prompts.draw(fits) for group in groups}))
        return batch

    def sample(self, engine: Engine, rows: Mapping[int, Row]) -> Batch:
        """`rows` has each group's. A sampled response's `extra` has whether it `stopped`, and any `reward`."""
        started = time.perf_counter()
        starts = {group: self._start(row, group) for group, row in rows.items() if self._is_sampled()}
        ready = [self._ready_made(row, group) for group, row in rows.items() if group not in starts]
        count, episodes = self._config.rollout.samples_per_prompt, []
        generating = doing("Generating for the evaluation" if self._held_out else "Generating")
        if self.function:
            jobs = [self._job(engine, rows[group], start) for group, start in starts.items() for _ in range(count)]
            with generating:
                results, episodes = self.function.run(jobs), [episode for _, episode, _ in jobs]
        else:
            prompts = [start.prompt.tolist() for start in starts.values()]
            limits = [self._response_limit(start, engine) for start in starts.values()]
            options = self._options(engine)
            with generating:
                replies = engine.generate(prompts, samples_per_prompt=count, max_new_tokens=limits, **options)
            results = [
                [_as_sample(prompt, one)] for prompt, group in zip(prompts, replies, strict=True) for one in group
            ]
        generated = time.perf_counter()
        groups = [group for group in starts for _ in range(count)]
        responses = [
            self._response(engine, rows[group], starts[group], result, episode)
            for group, result, episode in zip_longest(groups, results, episodes)
        ]
        failures, warnings = self.grading.grade(responses)
        totals = {"time/generate": generated - started, "time/reward": time.perf_counter() - generated, **failures}
        totals["tokens/generated"] = sum(response.generated_tokens for response in responses)
        return Batch(ready + responses, totals, warnings)

    async def sample_group(self, engine: Engine, group: int) -> list[Response]:
        """Draw the next row, which the group then holds, and return its attempts. They are not graded yet."""
        row = self.prompts.draw(partial(self.can_sample, engine=engine), group=group)
        if not self._is_sampled():
            return [self._ready_made(row, group)]
        start, count = self._start(row, group), self._config.rollout.samples_per_prompt
        if self.function:
            jobs = [self._job(engine, row, start) for _ in range(count)]
            played = zip(await self.function.play(jobs), jobs, strict=True)
            return [self._response(engine, row, start, result, episode) for result, (_, episode, _) in played]
        prompt, limit = start.prompt.tolist(), self._response_limit(start, engine)
        drawn = await engine._complete_group(
            prompt, count, max_new_tokens=limit, affinity=group, **self._options(engine)
        )
        return [self._response(engine, row, start, [_as_sample(prompt, one)], None) for one in drawn]

    def _is_sampled(self) -> bool:
        return self._random.random() < self._config.rollout.on_policy_fraction

    def _start(self, row: Row, group: int) -> Sample:
        """Return a sample with no response yet."""
        teacher_prompt = self._data.encode(row.teacher_prompt, self.tokenizer) if row.teacher_prompt else None
        prompt = self._data.encode(row.prompt, self.tokenizer)
        return Sample(prompt=prompt, response=[], teacher_prompt=teacher_prompt, group=group)

    def _ready_made(self, row: Row, group: int) -> Response:
        samples = [sample.replace(group=group) for sample in self._data.demonstration(row, self.tokenizer)]
        return Response(row=row, group=group, samples=samples)

    def _options(self, engine: Engine) -> dict[str, Any]:
        options: dict[str, Any] = {"temperature": self._config.temperature, "return_routes": self.replays(engine)}
        return options | {"truncation": self._truncation, "stop_token_ids": self.stop_tokens(engine)}

    def _job(self, engine: Engine, row: Row, start: Sample) -> Job:
        messages, tools, variables = self._data.chat(row.prompt)
        context = engine.context_tokens
        if not (self._held_out and self._config.rollout.max_new_tokens):
            context = min(context, self._config.token_budget)
        episode = Episode(
            engine,
            start.prompt.tolist(),
            max_new_tokens=self._response_limit(start, engine),
            group=cast(int, start.group),
            context_tokens=context,
            chat_template_kwargs=variables,
            **self._options(engine),
        )
        task = Task(label=row.label, row=row.columns, tokenizer=self.tokenizer, messages=messages, tools=tools)
        return row.where, episode, task

    def _response(
        self, engine: Engine, row: Row, start: Sample, result: list[Sample] | Failure, episode: Episode | None
    ) -> Response:
        if episode and isinstance(result, list) and (problem := self._problem(result, start, self.replays(engine))):
            result = "error", problem
        return self.grading.response(row, start, result, episode, set(self.stop_tokens(engine)))

    def stop_tokens(self, engine: Engine | None) -> list[int]:
        """The model's own, and those that end a ready-made response."""
        stops = self._end_tokens.union(engine.stop_token_ids if engine else ())
        return sorted(token for token in stops if token < self.family.hf.vocab_size)

    def _response_limit(self, start: Sample, engine: Engine) -> int:
        wanted = self._config.rollout.max_new_tokens or self._config.token_budget - _prompt_tokens(start, start)
        return min(wanted, engine.context_tokens - len(start.prompt))

    def _problem(self, samples: list[Sample], start: Sample, needs_routes: bool) -> str | None:
        """Say why a rollout function's samples cannot be used. The workers could not name the row."""
        if self._truncation:  # the log-probs are NaN, and so is whatever was made from them
            samples = [sample.replace(**dict.fromkeys(TOKEN_FIELDS)) for sample in samples]
        try:
            check_samples(samples, self.family.hf.vocab_size, self.family.placeholders)
        except InputError as error:
            return f"returned samples that cannot be used: {error}"
        budget = self._config.token_budget
        for sample in samples:
            if sample.group not in (None, start.group):
                return f"returned a sample with group={sample.group!r:.40}, but the trainer sets the groups."
            if (tokens := _prompt_tokens(sample, start) + len(sample.response)) > budget and not self._held_out:
                return f"returned a sample of {tokens} tokens, over the budget of {budget}. Raise packing.max_tokens."
            if needs_routes and sample.routed_experts is None:
                return "returned a sample with no routes. Use episode.sample(), or set rollout.replay_routes=false."
        return None


def _prompt_tokens(sample: Sample, start: Sample) -> int:
    """Of the longer of the student's prompt and the teacher's."""
    taught = start.teacher_prompt if sample.teacher_prompt is None else sample.teacher_prompt
    return max(len(sample.prompt), 0 if taught is None else len(taught))


def _as_sample(prompt: list[int], completion: Completion) -> Sample:
    return Sample(
        prompt=prompt,
        response=completion.tokens,
        rollout_logprobs=completion.logprobs,
        weight_version=completion.weight_version,
        routed_experts=completion.routed_experts,
        extra={"stopped": completion.stop_reason == "stop"},
    )
