"""From rows of the prompt file to samples. Token ids go from the engine to the trainer untouched."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

from megatron_rl import InputError, Sample, check_samples
from megatron_rl.bridges import Family, load_tokenizer, read_family
from megatron_rl.rollout import Completion, EmbeddedEngine, Episode, SGLangEngine, Truncation
from megatron_rl.sample import TOKEN_FIELDS
from megatron_rl.trainer.batch import Batch, Response
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile, Row
from megatron_rl.trainer.episodes import Failure, RolloutFunction, Task
from megatron_rl.trainer.grading import Grading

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
        data.placeholders = self.family.placeholders
        self.grading: Grading = Grading(config, data, self.tokenizer, cleanup, shared.grading if shared else None)
        self.has_reward, self._end_tokens = self.grading.has_reward, data.end_token_ids(self.tokenizer)
        self._random, self._draws = random.Random(config.seed), data.draws(config.seed, tokenizer=self.tokenizer)
        # `fits` raises if no row does, and that should come before the model loads.
        if config.sft and not held_out:
            any(map(self._can_imitate, data.rows))
        if config.steps and not held_out:
            any(map(self._can_pair if data.has_pairs else self.can_sample, data.rows))

    def state(self) -> dict[str, Any]:
        return {"position": self._draws.position, "random": list(self._random.getstate()[1])}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._draws = self._data.draws(self._config.seed, state["position"], tokenizer=self.tokenizer)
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
        share = self._config.packing.share_prefixes and self.family.shares_prefixes
        return self._data.pair_fits(row, self.tokenizer, self._config.token_budget, share=share)

    def _usable(self, fits: Callable[[Row], bool]) -> Iterator[Row]:
        while row := next(filter(fits, islice(self._draws, 2 * len(self._data.rows))), None):  # a whole pass at least
            yield row
        raise InputError(f"No row fits both when sampled and with its own response. {self._data}")

    def demonstrations(self, count: int) -> list[Sample]:
        """Draw rows for the supervised phase."""
        return [one for row in islice(self._usable(self._can_imitate), count) for one in self._ready_made(row, 0)]

    def pairs(self) -> list[Sample]:
        """Draw a step's pairs, each as a group."""
        rows = enumerate(islice(self._usable(self._can_pair), self._config.rollout.prompts_per_step))
        return [sample.replace(group=group) for group, row in rows for sample in self._data.pair(row, self.tokenizer)]

    def rollout(self, engine: Engine, count: int) -> Batch:
        """Draw `count` groups, and up to `max_resamples` times put new prompts in the place of the uniform ones."""
        rows = self._usable(lambda row: self.can_sample(row, engine))
        batch = self.sample(engine, dict(enumerate(islice(rows, count))))
        for _ in range(self._config.rollout.max_resamples):
            if groups := batch.uniform_groups():
                batch.replace(groups, self.sample(engine, dict(zip(groups, rows, strict=False))))
        return batch

    def sample(self, engine: Engine, rows: Mapping[int, Row]) -> Batch:
        """`rows` has each group's. A sampled response's `extra` has whether it `stopped`, and any `reward`."""
        started, fraction = time.perf_counter(), self._config.rollout.on_policy_fraction
        starts = {group: self._start(row, group) for group, row in rows.items() if self._random.random() < fraction}
        ready = [
            Response(row=row, group=group, samples=self._ready_made(row, group))
            for group, row in rows.items()
            if group not in starts
        ]
        drawn = list(self._draw(engine, starts, rows))
        generated = time.perf_counter()
        stops = set(self.stop_tokens(engine))
        responses = [
            self.grading.response(rows[at], starts[at], result, episode, stops) for at, result, episode in drawn
        ]
        failures, warnings = self.grading.grade(responses)
        totals = {"time/generate": generated - started, "time/reward": time.perf_counter() - generated, **failures}
        totals["tokens/generated"] = sum(response.generated_tokens for response in responses)
        return Batch(ready + responses, totals, warnings)

    def _start(self, row: Row, group: int) -> Sample:
        """Return a sample with no response yet."""
        teacher_prompt = self._data.encode(row.teacher_prompt, self.tokenizer) if row.teacher_prompt else None
        prompt = self._data.encode(row.prompt, self.tokenizer)
        return Sample(prompt=prompt, response=[], teacher_prompt=teacher_prompt, group=group)

    def _ready_made(self, row: Row, group: int) -> list[Sample]:
        return [sample.replace(group=group) for sample in self._data.demonstration(row, self.tokenizer)]

    def _draw(
        self, engine: Engine, starts: dict[int, Sample], rows: Mapping[int, Row]
    ) -> Iterator[tuple[int, list[Sample] | Failure, Episode | None]]:
        """Yield each attempt's group, its samples, and its episode if it is one."""
        rollout, prompts = self._config.rollout, {group: start.prompt.tolist() for group, start in starts.items()}
        limits = {group: self._response_limit(start, engine) for group, start in starts.items()}
        routes = self.replays(engine)
        options: dict[str, Any] = {"temperature": self._config.temperature, "return_routes": routes}
        options |= {"truncation": self._truncation} if self._truncation else {}  # a user's engine need not know it
        options["stop_token_ids"] = self.stop_tokens(engine)
        if self.function is None:
            count, each = rollout.samples_per_prompt, list(limits.values())
            replies = engine.generate(list(prompts.values()), samples_per_prompt=count, max_new_tokens=each, **options)
            for group, completions in zip(starts, replies, strict=True):
                yield from ((group, [_as_sample(prompts[group], one)], None) for one in completions)
            return
        groups = [group for group in starts for _ in range(rollout.samples_per_prompt)]
        jobs = [
            (
                rows[group].where,
                Episode(engine, prompts[group], max_new_tokens=limits[group], group=group, **options),
                Task(label=rows[group].label, row=rows[group].columns, tokenizer=self.tokenizer),
            )
            for group in groups
        ]
        for group, (_, episode, _), result in zip(groups, jobs, self.function.run(jobs), strict=True):
            problem = self._problem(result, starts[group], routes) if isinstance(result, list) else None
            yield group, ("error", problem) if problem else result, episode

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
