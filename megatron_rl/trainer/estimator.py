"""From a step's rewards to its advantages, as the `advantage` section says."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from megatron_rl import InputError, Sample, advantages
from megatron_rl.losses import LossBase
from megatron_rl.trainer.batch import fill
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.plugins import find
from megatron_rl.trainer.reward_script import is_async, raised
from megatron_rl.trainer.signals import check_rewarded

Scorer = Callable[[list[Sample]], Sequence[torch.Tensor]]  # a number for each response token


class Estimator:
    """Making one finds a user's estimator, so do that before any model loads."""

    def __init__(self, config: RunConfig, loss: LossBase) -> None:
        self._config, self._loss, options = config, loss, config.advantage
        self.penalty = advantages.KLPenalty(coef=options.kl_coef, target=options.kl_target, horizon=options.kl_horizon)
        self._own = _OwnEstimator(options.name) if ":" in options.name else None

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
            samples = [sample.replace(advantages=value) for sample, value in zip(samples, values, strict=True)]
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
        batch = advantages.AdvantageBatch(samples, rewards, episodes)
        if self._own:
            return fill(samples, "advantages", self._own(batch, is_penalized=bool(self.penalty.coef)))
        totals, groups = batch.rewards, batch.groups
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


class _OwnEstimator:
    def __init__(self, name: str) -> None:
        self._where, self._function = f"advantage.name={name!r}", find("advantage.name", name, {})
        try:
            inspect.signature(self._function).bind(None)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._where} must be a function of one argument, an AdvantageBatch: {error}") from None
        if is_async(self._function) or isinstance(self._function, type):
            raise InputError(f"{self._where} must be a plain function, and not a class or an `async def`.")

    def __call__(self, batch: advantages.AdvantageBatch, *, is_penalized: bool) -> list[torch.Tensor]:
        try:
            result = self._function(batch)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self._where} {raised(error)[1]}") from error
        if is_penalized and not batch._rewards_were_read:
            raise InputError(
                f"{self._where} read neither batch.rewards nor batch.token_rewards, so advantage.kl_coef has no "
                "effect. Read one of them, or set loss.kl_coef in its place."
            )
        is_list = isinstance(result, list | tuple) or (isinstance(result, np.ndarray | torch.Tensor) and result.ndim)
        if not is_list or len(result) != len(batch.samples):
            given = f"{len(result)} advantages" if is_list else f"{result!r:.60}"
            raise InputError(
                f"{self._where} returned {given} for {len(batch.samples)} samples. Return a list with one entry for "
                "each sample: a number, or one number for each response token."
            )
        return [self._checked(at, *pair) for at, pair in enumerate(zip(batch.samples, result, strict=True))]

    def _checked(self, index: int, sample: Sample, value: Any) -> torch.Tensor:
        where = f"{self._where}: the advantage of samples[{index}]"
        try:  # as float32, which is what must be finite
            tensor = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value).detach().cpu().float()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{where} is {value!r:.60}, not a number or one for each response token.") from None
        if tensor.shape not in ((), sample.response.shape):
            raise InputError(
                f"{where} has shape {list(tensor.shape)} but the response has {len(sample.response)} tokens."
            )
        tensor = tensor.where(sample.trained, 0) if tensor.ndim else tensor
        if not tensor.isfinite().all():
            raise InputError(f"{where} is not finite.")
        return tensor
