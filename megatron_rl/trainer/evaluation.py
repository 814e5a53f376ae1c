"""The reward on held-out prompts. Every evaluation samples all of them, and none is trained on.

Nothing but the model can raise the score: prompts that the run trains on are scored apart, and a failure scores lowest.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean

from megatron_rl import InputError, WorkerGroup
from megatron_rl.background import in_background
from megatron_rl.losses import LossBase
from megatron_rl.progress import doing
from megatron_rl.rollout import EmbeddedEngine, Truncation
from megatron_rl.trainer.batch import Batch, means, pass_rates
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.eval_config import SCORE, option_of
from megatron_rl.trainer.held_out_pairs import HeldOutPairs
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.sampler import Engine, Sampler
from megatron_rl.trainer.signals import sampled_sets
from megatron_rl.trainer.stream import RolloutStream

# Checkpoints store the setting, so any other data option counts only where it differs from its default.
_ALWAYS_IN_SETTING = {"subset", "split", "prompt_key", "label_key", "response_key", "teacher_prompt_key"}
_ALWAYS_IN_SETTING |= {"system_prompt", "chat_template", "drop_bad_rows", "max_prompt_tokens"}


class Evaluation:
    """Attributes:
    setting: Changes with anything that makes two evaluations' scores incomparable.
    """

    def __init__(
        self,
        config: RunConfig,
        loss: LossBase,
        training: PromptFile,
        sampler: Sampler,
        cleanup: ExitStack,
        say: Callable[[str], None],
    ) -> None:
        assert config.eval
        self._every, self._last, self._has_names = config.eval.every, config.total_steps, bool(config.eval.sets)
        self._loss, self._supervised, sampled = loss, range(1, config.sft_steps + 1), sampled_sets(config, loss)
        self._sets = [_HeldOut(name, config, training, sampler, cleanup, say) for name in sampled]
        paired = [name for name in config.eval_sets if name not in sampled]
        self._pairs = [HeldOutPairs(name, config, training, sampler, say) for name in paired]
        scored = self._sets or self._pairs
        if config.checkpoint and config.checkpoint.keep_best and all(one.is_all_seen for one in scored):
            where = "eval.sets" if self._has_names else "eval.data"
            raise InputError(f"checkpoint.keep_best has no score to go by: all of {where} is in the training data.")
        settings = sorted(one.setting for one in self._sets) or sorted(_digest(one.setting) for one in self._pairs)
        self.setting = settings[0] if len(settings) == 1 else _digest(settings)
        self._overlaps = len(self._sets) > 1 and all(one.can_overlap for one in self._sets)

    def is_due(self, step: int) -> bool:
        return step == self._last or (self._every is not None and step % self._every == 0)

    def run(self, step: int, actor: WorkerGroup, stream: RolloutStream | None, log: RunLog) -> dict[str, float]:
        started = time.perf_counter()
        with doing("Evaluating"):
            found = self._sample(step, stream, log) if stream and self._sets else {}
            # The supervised phase ends by replacing the reference, so a loss from within it could not be compared.
            for one in self._pairs if step not in self._supervised else ():
                found |= one.metrics(actor, self._loss)
        losses = [found[name] for one in self._pairs if (name := f"{one.prefix}/loss") in found]
        if losses and not self._sets:
            found[SCORE] = -fmean(losses)
        return found | {"time/eval": time.perf_counter() - started}

    def _sample(self, step: int, stream: RolloutStream, log: RunLog) -> dict[str, float]:
        with stream.aside() as engine:
            draws = [one.prepare(engine) for one in self._sets]
            if self._overlaps:  # the servers need not idle while one set's longest response ends
                draws = [in_background(draw).result for draw in draws]
            batches = [draw() for draw in draws]
        found: dict[str, float] = {}
        for one, batch in zip(self._sets, batches, strict=True):
            log.write_transcripts(batch, step, held_out=one.name)
            found |= one.metrics(batch)
        scores = [found[name] for one in self._sets if (name := f"{one.prefix}/reward/mean") in found]
        if self._has_names and scores:
            found[SCORE] = fmean(scores)
        return found


class _HeldOut:
    """One set.

    Attributes:
        can_overlap: Whether it may be drawn in a thread, beside other sets. The user's own code then runs elsewhere.
    """

    def __init__(
        self,
        name: str,
        config: RunConfig,
        training: PromptFile,
        sampler: Sampler,
        cleanup: ExitStack,
        say: Callable[[str], None],
    ) -> None:
        options, self._say, self._seed = config.eval_sets[name], say, config.seed
        self.name, self._option, self.prefix = name, option_of(name), f"eval/{name}" if name else "eval"
        self._title = f"Held out as {name}" if name else "Held out"
        data_config, reward = options.data_config(config.data), options.reward_config(config.reward)
        self._data = data = PromptFile(data_config, reward=reward.name, held_out=True)
        say(f"{self._title}: {data}")

        truncation, count = options.truncation, options.samples_per_prompt or 1
        is_greedy = truncation == Truncation(top_k=1)
        if is_greedy and count > 1 and not sampler.function:  # a function's tools may be random
            say(f"Greedy responses are all alike, so each prompt gets one in place of {count}.")
            count = 1
        ks = options.pass_at or (count, *(2**power for power in range(count.bit_length())))
        self._ks, self._threshold = sorted({k for k in ks if k <= count}), options.pass_threshold or 0.0
        self._unchecked_limit = options.max_new_tokens
        sizes = {"samples_per_prompt": count, "max_new_tokens": options.max_new_tokens or config.rollout.max_new_tokens}
        rollout = config.rollout.model_copy(update={**sizes, "on_policy_fraction": 1.0, "replay_routes": False})
        temperature = 1.0 if is_greedy else options.temperature or config.temperature
        config = config.model_copy(update={"rollout": rollout, "temperature": temperature, "reward": reward})
        self._sampler = Sampler(config, data, sampler.function, cleanup, held_out_from=sampler, truncation=truncation)
        if not self._sampler.has_reward:
            raise InputError(f"The {self._option} section needs a reward. Give its rows labels, or set reward.name.")
        self.can_overlap = bool(rollout.sglang and not rollout.function and reward.deadline)

        self._rows = dict(enumerate(data.rows))
        self._seen = {at for at, row in self._rows.items() if config.total_steps and training.has_prompt(row)}
        self.is_all_seen = len(self._seen) == len(self._rows)
        if self._seen:
            where = f"{self.prefix}/seen/"
            say(f"{len(self._seen)} of the held-out prompts are in the training data too. They go under {where}.")
        changed = data_config.model_dump(exclude={"path"}, exclude_defaults=True)
        rows = data.fingerprint, data_config.model_dump(include=_ALWAYS_IN_SETTING) | changed, sorted(self._seen)
        drawing = temperature, count, config.max_response_tokens, rollout.function, *filter(None, [truncation])
        self.setting = _digest((rows, drawing, reward.name))

    def prepare(self, engine: Engine) -> Callable[[], Batch]:
        """Leave out the rows that the engine has no room for, and return what draws the others."""
        usable = {at: row for at, row in self._rows.items() if self._sampler.can_sample(row, engine)}
        if len(usable) < len(self._rows):
            self._rows = usable
            self._say(f"{self._title}: {self._data}")
        limit, self._unchecked_limit = self._unchecked_limit, None
        if limit and limit >= engine.context_tokens:
            self._say(
                f"Warning: {self._option} has max_new_tokens={limit}, but the engine's context ends a prompt and its "
                f"response at {engine.context_tokens} tokens."
            )
        return partial(self._draw, engine)

    def _draw(self, engine: Engine) -> Batch:
        # With a generator of its own, no set's score depends on the sets before it, and training does not on any.
        with engine._seeded(self._seed) if isinstance(engine, EmbeddedEngine) else nullcontext():
            return self._sampler.sample(engine, self._rows)

    def metrics(self, batch: Batch) -> dict[str, float]:
        if any(response.samples and response.reward is None for response in batch.responses):
            raise InputError("A held-out sample has no reward. Set reward.name, or return episode.sample(reward=...).")
        lowest = min(0.0, *(response.reward or 0.0 for response in batch.responses))
        for warning in batch.warnings:
            self._say(f"Warning, in the evaluation, where a failure scores {lowest:g}: {warning}")
        scored = [one if one.samples else replace(one, reward=lowest) for one in batch.responses]
        found = {name: value for name, value in batch.totals.items() if name.startswith("reward/")}
        for prefix, is_seen in (("", False), ("seen/", True)):
            part = [response for response in scored if (response.group in self._seen) == is_seen]
            own = means(part) | pass_rates(part, self._ks, self._threshold)
            found |= {prefix + name: value for name, value in own.items() if "ready_made" not in name}
            if part or not is_seen:
                found[f"{prefix}data/rows"] = len({response.group for response in part})
        found["data/dropped"] = sum(self._data.dropped.values())
        return {f"{self.prefix}/{name}": value for name, value in found.items()}


def _digest(setting: object) -> str:
    return hashlib.sha256(repr(setting).encode()).hexdigest()[:16]
