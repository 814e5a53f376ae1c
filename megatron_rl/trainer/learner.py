"""From a rollout to optimizer steps: the policy's workers, and those of a teacher and a critic where there is one."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch

from megatron_rl import InputError, Sample, WorkerGroup, advantages, check_tokenizers
from megatron_rl.losses import LossBase, SFTLoss, ValueLoss
from megatron_rl.rollout import SGLangTeacher
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.signals import corrects_by_ratio, served_top_k, wants_advantages
from megatron_rl.trainer.speed import Speed

_COUNTS = ("tokens/trained", "tokens/computed", "samples/skipped", "skipped_step")


class Learner:
    """Attributes:
    trained: The workers that a checkpoint holds, by name.
    """

    def __init__(self, config: RunConfig, loss: LossBase, groups: ExitStack) -> None:
        self._config, self._loss, self._rollouts = config, loss, 0
        teacher, critic, estimator = config.teacher, config.critic, config.advantage
        for other in (teacher, critic):
            if other and other.path:
                check_tokenizers(config.model.path, other.path)
        self._penalty = advantages.KLPenalty(
            coef=estimator.kl_coef, target=estimator.kl_target, horizon=estimator.kl_horizon
        )
        self._speed, self._gap_is_known = Speed(config), False
        self._uses_reference = bool(estimator.kl_coef) or "ref_logprobs" in loss.requires
        self._served: SGLangTeacher | None = None
        if teacher and teacher.sglang:
            options = teacher.sglang.model_dump()
            self._served = groups.enter_context(SGLangTeacher(options.pop("urls"), model=teacher.path, **options))
            check_tokenizers(config.model.path, self._served.model_path)
        self.actor = self._teacher = groups.enter_context(WorkerGroup(config.worker_config()))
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
            sections = {"parallel": critic.parallel, "optimizer": critic.optimizer}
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

    def check_alive(self) -> None:
        """Raise `WorkerError` if a group has lost a rank."""
        for workers in (*self.trained.values(), self._teacher):
            _ = workers.weight_version

    def imitate(self, samples: list[Sample], lr: float | None) -> dict[str, float]:
        started = time.perf_counter()
        self.actor.forward_backward(samples, loss := SFTLoss())
        metrics, seconds = self.actor.optimizer_step(lr), time.perf_counter() - started
        return metrics | self._speed.of_update(samples, loss, metrics, seconds) | {"time/train": seconds}

    def begin_new_phase(self) -> None:
        self.actor.reset_optimizer()
        if self._uses_reference:
            self.actor.reset_reference()

    def learn(self, samples: list[Sample]) -> dict[str, float]:
        started = time.perf_counter()
        return self._learn(samples) | {"time/train": time.perf_counter() - started}

    def _learn(self, samples: list[Sample]) -> dict[str, float]:
        config = self._config
        metrics: dict[str, float] = {}
        self._rollouts += 1
        if config.updates_per_rollout > 1 or self._penalty.coef or (config.teacher and config.teacher.advantage_coef):
            samples = _attach(samples, "old_logprobs", self.actor.compute_logps(samples))
        if wants_advantages(self._loss):
            samples = self._with_advantages(samples)
        if self._penalty.coef:
            metrics |= {"reward/kl": self._penalty.last_kl, "reward/kl_coef": self._penalty.coef}
        if self._teacher is not self.actor and "teacher" in self._loss.requires:
            samples = _attach(samples, "teacher_hidden", self._teacher.compute_teacher_hidden(samples))
        if self._served and (k := served_top_k(self._loss)):
            samples = _attach(samples, "teacher_topk", self._served.compute_teacher_topk(samples, k))

        if config.critic:
            updates = self._update(self._critic, samples, ValueLoss(clip=config.critic.clip))
            metrics |= {f"critic/{name}": value for name, value in updates.items()}
            if self._rollouts <= config.critic.warmup_steps:
                return metrics | self._sampler_gap(samples)
        # A step measures the gap itself, unless it skips every sample or an earlier update has moved the weights.
        unmeasured = config.updates_per_rollout > 1 or all(map(self._loss.adds_no_gradient, samples))
        gap = self._sampler_gap(samples) if unmeasured or self._owes_whole_gap() else {}
        if config.rollout.max_staleness and self._loss.uses_old_logprobs:
            # An importance weight starts from the current log-probs, which the step finds with no further pass.
            change = corrects_by_ratio(self._loss)
            samples = [
                one.replace(old_logprobs=one.rollout_logprobs) if change else one.replace(weight_version=None)
                for one in samples
            ]
        started = time.perf_counter()
        updates = self._update(self.actor, samples, self._loss)
        return (
            metrics | updates | gap | self._speed.of_update(samples, self._loss, updates, time.perf_counter() - started)
        )

    def _with_advantages(self, samples: list[Sample]) -> list[Sample]:
        options, teacher = self._config.advantage, self._config.teacher
        if "advantages" in self._loss.requires and not teacher and any("reward" not in s.extra for s in samples):
            raise InputError("A sample has no reward. Set reward.name, or return episode.sample(reward=...).")
        rewards: Sequence[Any] = [sample.extra.get("reward", 0.0) for sample in samples]
        if self._penalty.coef:
            samples = _attach(samples, "ref_logprobs", self.actor.compute_ref_logps(samples))
            rewards = self._penalty.apply(samples, rewards)
        totals, groups = (
            [torch.as_tensor(r, dtype=torch.float64).sum().item() for r in rewards],
            [s.group for s in samples],
        )
        values: Sequence[Any]
        match options.name:
            case "grpo":
                values = advantages.group_advantages(totals, groups, normalize=options.normalize)
            case "rloo":
                values = advantages.rloo_advantages(totals, groups)
            case "opmd":
                values = advantages.opmd_advantages(totals, groups, baseline=options.baseline, tau=options.tau)
            case "reinforce_pp":
                values = advantages.reinforce_pp_advantages(samples, rewards, gamma=options.gamma)
            case "gae":
                samples = _attach(samples, "old_values", self._critic.compute_values(samples))
                values, returns = advantages.gae(samples, rewards, gamma=options.gamma, lam=options.lam)
                samples = _attach(samples, "returns", returns)
                values = advantages.whiten(samples, values) if options.normalize else values
        samples = _attach(samples, "advantages", values)
        if teacher and teacher.advantage_coef:
            taught = (
                self._served.compute_teacher_logps(samples, temperature=self._config.temperature)
                if self._served
                else self._teacher.compute_teacher_logps(samples)
            )
            values = advantages.distillation_advantages(samples, taught, coef=teacher.advantage_coef)
            samples = _attach(samples, "advantages", values)
        return samples

    def _update(self, workers: WorkerGroup, samples: list[Sample], loss: LossBase) -> dict[str, float]:
        """Take `updates_per_rollout` steps, each on whole groups. Add up their counts, and average the rest."""
        count, groups = self._config.updates_per_rollout, sorted({cast(int, sample.group) for sample in samples})
        part_of: dict[Any, int] = {group: at % count for at, group in enumerate(groups)}  # a group may be missing
        parts = [[sample for sample in samples if part_of[sample.group] == part] for part in range(count)]
        steps = [workers.train_step(part, loss) for part in parts if part]
        return {
            name: (sum if name in _COUNTS else fmean)([step[name] for step in steps if name in step])
            for name in dict.fromkeys(name for step in steps for name in step)
        }

    def _owes_whole_gap(self) -> bool:
        return self._config.rollout.max_logprob_gap is not None and not self._gap_is_known

    def _sampler_gap(self, samples: list[Sample]) -> dict[str, float]:
        """Use `old_logprobs` if they are there. Otherwise score one group, or for a limit the whole first rollout."""
        whole, self._gap_is_known = self._owes_whole_gap(), True
        if samples[0].old_logprobs is None:
            samples = samples if whole else samples[-self._config.rollout.samples_per_prompt :]
            samples = _attach(samples, "old_logprobs", self.actor.compute_logps(samples))
        gaps = [
            (sample.old_logprobs - sample.rollout_logprobs).abs()[sample.trained]
            for sample in samples
            if sample.old_logprobs is not None and sample.rollout_logprobs is not None
        ]
        if not gaps:
            return {}
        gap = torch.cat(gaps)
        values = {"mean": gap.mean(), "p99": np.quantile(gap.numpy(), 0.99), "max": gap.max()}
        return {f"logprob_gap/{name}": float(value) for name, value in values.items()}


def _attach(samples: Sequence[Sample], field: str, values: Sequence[Any]) -> list[Sample]:
    return [sample.replace(**{field: value}) for sample, value in zip(samples, values, strict=True)]
