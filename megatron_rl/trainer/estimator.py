"""From a step's rewards to its advantages, as the `advantage` section says."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from megatron_rl import InputError, Sample, advantages
from megatron_rl.losses import LossBase
from megatron_rl.trainer.batch import attach, fill
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.signals import check_rewarded

Scorer = Callable[[list[Sample]], Sequence[torch.Tensor]]  # a number for each response token


class Estimator:
    def __init__(self, config: RunConfig, loss: LossBase) -> None:
        self._config, self._loss, options = config, loss, config.advantage
        self.penalty = advantages.KLPenalty(coef=options.kl_coef, target=options.kl_target, horizon=options.kl_horizon)

    def with_advantages(
        self, samples: list[Sample], episodes: list[int], *, reference: Scorer, critic: Scorer, teacher: Scorer
    ) -> list[Sample]:
        """`episodes` has each sample's attempt. A scorer is called only if the config has a use for it."""
        options = self._config.advantage
        if any(sample.advantages is not None for sample in samples) and options != type(options)():
            raise InputError(
                f"{self._config.rollout.function} returned samples with advantages of their own, on which the "
                "advantage section would have no effect. Remove one of the two."
            )
        if any(sample.advantages is None for sample in samples):
            samples = self._with_estimates(samples, episodes, reference, critic)
        if self._config.teacher and (coef := self._config.teacher.advantage_coef):
            values = advantages.distillation_advantages(samples, teacher(samples), coef=coef)
            samples = attach(samples, "advantages", values)
        return samples

    def _with_estimates(
        self, samples: list[Sample], episodes: list[int], reference: Scorer, critic: Scorer
    ) -> list[Sample]:
        options, rewarded = self._config.advantage, all("reward" in sample.extra for sample in samples)
        if "advantages" in self._loss.requires and not self._config.teacher and not rewarded:
            raise InputError("A sample has no reward. Set reward.name, or return episode.sample(reward=...).")
        check_rewarded(self._config, self._loss, has_reward=True)
        rewards: Sequence[Any] = [sample.extra.get("reward", 0.0) for sample in samples]
        if self.penalty.coef:
            samples = fill(samples, "ref_logprobs", reference(samples))
            rewards = self.penalty.apply(samples, rewards)
        totals = [torch.as_tensor(reward, dtype=torch.float64).sum().item() for reward in rewards]
        groups = [sample.group for sample in samples]
        values: Sequence[Any]
        match options.name:
            case "grpo":
                values = advantages.group_advantages(totals, groups, normalize=options.normalize, episodes=episodes)
            case "rloo":
                values = advantages.rloo_advantages(totals, groups, episodes=episodes)
            case "opmd":
                values = advantages.opmd_advantages(
                    totals, groups, baseline=options.baseline, tau=options.tau, episodes=episodes
                )
            case "reinforce_pp":
                values = advantages.reinforce_pp_advantages(samples, rewards, gamma=options.gamma)
            case "gae":
                samples = fill(samples, "old_values", critic(samples))
                values, returns = advantages.gae(samples, rewards, gamma=options.gamma, lam=options.lam)
                samples = fill(samples, "returns", returns)
                values = advantages.whiten(samples, values) if options.normalize else values
        return fill(samples, "advantages", values)
