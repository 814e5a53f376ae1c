"""From a rollout to optimizer steps: the policy's workers, and those of a teacher and a critic where there is one."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch

from megatron_rl import InputError, Sample, WorkerError, WorkerGroup, check_tokenizers
from megatron_rl.bridges import download_model, read_family
from megatron_rl.losses import LossBase, SFTLoss, ValueLoss
from megatron_rl.progress import doing
from megatron_rl.rollout import SGLangTeacher
from megatron_rl.trainer.batch import fill
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.estimator import Estimator
from megatron_rl.trainer.mismatch import FRESH_GAP, check_equal, gap_metrics, is_fresh
from megatron_rl.trainer.off_policy import with_old_logprobs
from megatron_rl.trainer.signals import served_top_k, wants_advantages

_MAX_SKIPPED = 3
Reductions = Mapping[str, tuple[str, float]]


class Learner:
    """Args:
        is_off_policy: Whether the loss came from `with_correction`.

    Attributes:
        trained: The workers that a checkpoint holds, by name.
    """

    def __init__(self, config: RunConfig, loss: LossBase, groups: ExitStack, *, is_off_policy: bool) -> None:
        self._config, self._loss, self._is_off_policy, self._rollouts = config, loss, is_off_policy, 0
        teacher, critic, estimator = config.teacher, config.critic, config.advantage
        for other in (teacher, critic):
            if other and other.path:
                check_tokenizers(config.model.path, other.path, may_add=other is critic)
        self._estimator = Estimator(config, loss)
        self._penalty = self._estimator.penalty
        self._family, self._gap_is_known = read_family(config.model.path, "lm", config.backend), False
        self._skipped: dict[str, int] = {}  # each worker's optimizer steps in a row
        self._diverged: str | None = None
        self._uses_reference = bool(estimator.kl_coef) or "ref_logprobs" in loss.requires
        self._served: SGLangTeacher | None = None
        if teacher and teacher.sglang:
            options = teacher.sglang.model_dump()
            self._served = groups.enter_context(SGLangTeacher(options.pop("urls"), model=teacher.path, **options))
            check_tokenizers(config.model.path, self._served.model_path)
        elif teacher and teacher.path:
            download_model(teacher.path)
        with doing("Loading the model"):
            self.actor = self._teacher = groups.enter_context(WorkerGroup(config.worker_config()))
        with doing("Loading the teacher"):
            if teacher and teacher.parallel:
                self._teacher = groups.enter_context(
                    WorkerGroup(config.worker_config(path=teacher.path, parallel=teacher.parallel))
                )
                self._teacher.init_teacher_model()
                self.actor.init_teacher_model(teacher.path, head_only=True)
            elif teacher and not teacher.sglang:
                self.actor.init_teacher_model(teacher.path, offload=teacher.offload)
        self.trained = {"actor": self.actor}
        if critic:
            self._critic_ids = read_family(critic.path or config.model.path, "value", config.backend).hf.vocab_size
            sections = {"parallel": critic.parallel, "optimizer": critic.optimizer}
            with doing("Loading the critic"):
                self._critic = self.trained["critic"] = groups.enter_context(
                    WorkerGroup(config.worker_config(path=critic.path, head="value", **sections))
                )

    def state(self) -> dict[str, Any]:
        adapted = self._penalty.coef if self._penalty.target else None
        return {"rollouts": self._rollouts, "kl_coef": adapted, "uses_reference": self._uses_reference}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._rollouts = state["rollouts"]
        if self._penalty.target and state["kl_coef"]:
            self._penalty.coef = state["kl_coef"]
        if self._config.sft and self._rollouts and self._uses_reference and not state["uses_reference"]:
            raise InputError("A KL term cannot be added now: the run did not keep its supervised model as a reference.")

    def versions(self) -> list[int]:
        return [workers.weight_version for workers in self.trained.values()]

    def is_alive(self) -> bool:
        """Whether every group still has its ranks. If so, an error of theirs would only come again."""
        try:
            _ = self.versions(), self._teacher.weight_version
        except WorkerError:
            return False
        return True

    def check_finite(self) -> None:
        if self._diverged:
            raise InputError(
                f"The {self._diverged}'s gradient was not finite in {_MAX_SKIPPED} optimizer steps in a row, which "
                "were skipped. Check the loss and its inputs, or lower the learning rate."
            )

    def imitate(self, samples: list[Sample], lr: float | None) -> dict[str, float]:
        return self._step_on(samples, SFTLoss(), lr)

    def prefer(self, pairs: list[Sample]) -> dict[str, float]:
        self._rollouts += 1
        return self._step_on(pairs, self._loss, None)

    def _step_on(self, samples: list[Sample], loss: LossBase, lr: float | None) -> dict[str, float]:
        started = time.perf_counter()
        with doing("Training"):
            self.actor.forward_backward(samples, loss)
            metrics, seconds = self.actor.optimizer_step(lr), time.perf_counter() - started
        self._count_skipped("actor", metrics)
        return metrics | self._speed(samples, loss, metrics, seconds) | {"time/train": seconds}

    def begin_new_phase(self) -> None:
        self.actor.reset_optimizer()
        if self._uses_reference:
            self.actor.reset_reference()

    def learn(self, samples: list[Sample], episodes: list[int]) -> dict[str, float]:
        """`episodes` has each sample's attempt. A field that a rollout function has filled in is left as it is."""
        started = time.perf_counter()
        with doing("Training"):
            return self._learn(samples, episodes) | {"time/train": time.perf_counter() - started}

    def _learn(self, given: list[Sample], episodes: list[int]) -> dict[str, float]:
        config, samples, current = self._config, given, None
        self._rollouts += 1
        version, started = self.actor.weight_version, time.perf_counter()
        if config.true_on_policy and (fresh := [at for at, one in enumerate(samples) if is_fresh(one, version)]):
            current = self.actor.compute_logps(samples)
            check_equal([samples[at] for at in fresh], [current[at] for at in fresh])
        if config.updates_per_rollout > 1 or self._penalty.coef or (config.teacher and config.teacher.advantage_coef):
            samples = fill(samples, "old_logprobs", current := current or self.actor.compute_logps(samples))
        metrics = self._fresh_gap(samples, current, version)
        if wants_advantages(self._loss):
            samples = self._estimator.with_advantages(
                samples, episodes, reference=self.actor.compute_ref_logps, critic=self._values, teacher=self._taught
            )
        if self._penalty.coef:
            metrics |= {"reward/kl": self._penalty.last_kl, "reward/kl_coef": self._penalty.coef}
        if self._teacher is not self.actor and "teacher" in self._loss.requires:
            samples = fill(samples, "teacher_hidden", self._teacher.compute_teacher_hidden(samples))
        if self._served and (k := served_top_k(self._loss)):
            samples = fill(samples, "teacher_topk", self._served.compute_teacher_topk(samples, k))
        metrics["time/train/scoring"] = (scored := time.perf_counter()) - started

        if config.critic:
            updates = self._update("critic", self._for_critic(samples), ValueLoss(clip=config.critic.clip))
            metrics |= {f"critic/{name}": value for name, value in updates.items()}
            metrics["time/train/critic"] = time.perf_counter() - scored
            if self._rollouts <= config.critic.warmup_steps:
                return metrics | self._sampler_gap(samples, current)
        # A step measures the gap itself, unless it skips every sample or an earlier update has moved the weights.
        unmeasured = config.updates_per_rollout > 1 or all(map(self._loss.adds_no_gradient, samples))
        gap = self._sampler_gap(samples, current) if unmeasured or self._owes_whole_gap() else {}
        if self._is_off_policy and self._loss.uses_old_logprobs:
            samples = with_old_logprobs(self._loss, samples, given)
        started = time.perf_counter()
        updates = self._update("actor", samples, self._loss)
        return metrics | updates | gap | self._speed(samples, self._loss, updates, time.perf_counter() - started)

    def _speed(
        self, samples: list[Sample], loss: LossBase, metrics: Mapping[str, float], seconds: float
    ) -> dict[str, float]:
        """The MFU is a lower bound: only the products with weights count, and the head's only at trained tokens."""
        config, family, computed = self._config, self._family, metrics.get("tokens/computed", 0)
        speed = {"perf/computed_tokens_per_second": computed / seconds}
        if config.log.peak_tflops:
            trained = sum(int(sample.trained.sum()) for sample in samples if not loss.adds_no_gradient(sample))
            products = family.active_parameters * computed + family.hf.hidden_size * family.hf.vocab_size * trained
            flops = (6 if config.lora is None else 4) * products  # a frozen weight needs no gradient of its own
            speed["perf/mfu"] = flops / seconds / (config.log.peak_tflops * 1e12 * config.parallel.world_size)
        return speed

    def _values(self, samples: list[Sample]) -> list[torch.Tensor]:
        return self._critic.compute_values(self._for_critic(samples))

    def _taught(self, samples: list[Sample]) -> list[torch.Tensor]:
        if self._served:
            return self._served.compute_teacher_logps(samples, temperature=self._config.temperature)
        return self._teacher.compute_teacher_logps(samples)

    def _update(self, name: str, samples: list[Sample], loss: LossBase) -> dict[str, float]:
        """Take `updates_per_rollout` steps, each on whole groups."""
        count, groups = self._config.updates_per_rollout, sorted({cast(int, sample.group) for sample in samples})
        part_of: dict[Any, int] = {group: at % count for at, group in enumerate(groups)}  # a group may be missing
        parts = [[sample for sample in samples if part_of[sample.group] == part] for part in range(count)]
        workers, steps = self.trained[name], []
        for part in filter(None, parts):
            metrics = workers.train_step(part, loss)
            self._count_skipped(name, metrics)
            if count == 1:
                return metrics
            steps.append((metrics, workers.get_metric_reductions()))
        return _merged(steps)

    def _for_critic(self, samples: list[Sample]) -> list[Sample]:
        """The policy may draw an id from its padding, of which a reward model of another size has less."""
        last = self._critic_ids - 1
        return [
            one.replace(prompt=one.prompt.clamp(max=last), response=one.response.clamp(max=last))
            if (torch.cat([one.prompt, one.response]) > last).any()
            else one
            for one in samples
        ]

    def _count_skipped(self, name: str, metrics: Mapping[str, float]) -> None:
        self._skipped[name] = self._skipped.get(name, 0) + 1 if metrics.get("skipped_step") else 0
        if self._skipped[name] >= _MAX_SKIPPED:
            self._diverged = name

    def _fresh_gap(self, samples: list[Sample], current: list[torch.Tensor] | None, version: int) -> dict[str, float]:
        """Score the fresh samples among stale ones: a group's worth, since fewer tokens would give a noisy mean."""
        size = self._config.rollout.samples_per_prompt
        fresh = [at for at, sample in enumerate(samples) if is_fresh(sample, version)]
        if len(fresh) < size or all(sample.weight_version in (None, version) for sample in samples):
            return {}
        chosen = [samples[at] for at in (fresh if current else fresh[-size:])]
        gaps = gap_metrics(chosen, [current[at] for at in fresh] if current else self.actor.compute_logps(chosen))
        return {FRESH_GAP: gaps["logprob_gap/mean"]} if gaps else {}

    def _owes_whole_gap(self) -> bool:
        return isinstance(self._config.rollout.max_logprob_gap, float) and not self._gap_is_known

    def _sampler_gap(self, samples: list[Sample], current: list[torch.Tensor] | None) -> dict[str, float]:
        """Without `current` log-probs, score one group, or for a limit that the user gave the whole first rollout."""
        whole, self._gap_is_known = self._owes_whole_gap(), True
        if current is None:
            samples = samples if whole else samples[-self._config.rollout.samples_per_prompt :]
            current = self.actor.compute_logps(samples)
        return gap_metrics(samples, current)


def _merged(steps: Sequence[tuple[Mapping[str, float], Reductions]]) -> dict[str, float]:
    """Reduce each metric over the updates as it was reduced within each."""
    merged = {}
    for name in dict.fromkeys(name for metrics, _ in steps for name in metrics):
        found = [(metrics[name], *how.get(name, ("mean", 1))) for metrics, how in steps if name in metrics]
        values, kinds, counts = zip(*found, strict=True)
        if kinds[0] == "mean":
            merged[name] = float(np.dot(values, counts) / max(sum(counts), 1))
        else:
            merged[name] = float(getattr(np, kinds[0])(values))  # unlike Python's max, NumPy's keeps a NaN
    return merged
