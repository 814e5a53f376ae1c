"""One advantage per token. A masked token is no action: it takes no step of discount, and its entry is 0.

A sample's reward is one number, earned at its last trained token, or one number per response token.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.sample import Sample


def gae(
    samples: Sequence[Sample], rewards: Sequence[Any], *, gamma: float = 1.0, lam: float = 0.95
) -> tuple[list[Tensor], list[Tensor]]:
    """Return generalized advantage estimates and the critic's returns, from the samples' `old_values`.

    The state after the last trained token has the value 0, whether or not the response was cut off.
    """
    _check_factors(gamma=gamma, lam=lam)
    advantages, returns = [], []
    for index, (sample, earned) in enumerate(zip(samples, token_rewards(samples, rewards), strict=True)):
        values = trained_values(sample, sample.old_values, f"samples[{index}].old_values")
        following = torch.cat([values[1:], torch.zeros_like(values[:1])])
        estimate = _discounted_sums(earned + gamma * following - values, gamma * lam)
        advantages.append(unmask(sample, estimate))
        returns.append(unmask(sample, estimate + values))
    return advantages, returns


def reinforce_pp_advantages(samples: Sequence[Sample], rewards: Sequence[Any], *, gamma: float = 1.0) -> list[Tensor]:
    """Return REINFORCE++'s advantages: the reward still to come at each token, whitened over the whole batch."""
    _check_factors(gamma=gamma)
    pairs = zip(samples, token_rewards(samples, rewards), strict=True)
    return whiten(samples, [unmask(sample, _discounted_sums(earned, gamma)) for sample, earned in pairs])


def whiten(samples: Sequence[Sample], advantages: Sequence[Any], *, eps: float = 1e-8) -> list[Tensor]:
    """Give the trained tokens' advantages a mean of 0 and a sample deviation of 1. Equal ones become exactly 0."""
    _check_count(samples, advantages, "advantages")
    parts = [trained_values(s, a, f"advantages[{i}]") for i, (s, a) in enumerate(zip(samples, advantages, strict=True))]
    flat = torch.cat(parts)
    if len(flat) < 2 or flat.min() == flat.max():
        return [torch.zeros(len(sample.response)) for sample in samples]
    mean, deviation = flat.mean(), flat.std() + eps
    return [unmask(sample, (part - mean) / deviation) for sample, part in zip(samples, parts, strict=True)]


def distillation_advantages(
    samples: Sequence[Sample], teacher_logprobs: Sequence[Any], *, coef: float = 1.0
) -> list[Tensor]:
    """Return the samples' advantages, or 0 where they have none, plus `coef * (teacher_logprobs - old_logprobs)`.

    As a policy gradient, the added term lowers the reverse KL from the teacher on the sampled tokens.
    """
    _check_count(samples, teacher_logprobs, "teacher_logprobs")
    results = []
    for index, (sample, teacher) in enumerate(zip(samples, teacher_logprobs, strict=True)):
        student = trained_values(sample, sample.old_logprobs, f"samples[{index}].old_logprobs")
        gain = trained_values(sample, teacher, f"teacher_logprobs[{index}]") - student
        given = 0.0 if sample.advantages is None else sample.advantages
        own = trained_values(sample, given, f"samples[{index}].advantages")
        results.append(unmask(sample, own + coef * gain))
    return results


def token_rewards(samples: Sequence[Sample], rewards: Sequence[Any]) -> list[Tensor]:
    """Return what each trained token earns."""
    _check_count(samples, rewards, "rewards")
    results = []
    for index, (sample, reward) in enumerate(zip(samples, rewards, strict=True)):
        earned = trained_values(sample, reward, f"rewards[{index}]")
        if not torch.as_tensor(reward).ndim:
            earned[:-1] = 0
        elif torch.as_tensor(reward)[~sample.trained].nan_to_num().any():
            raise InputError(f"rewards[{index}] is not 0 on a masked token, where it would be lost.")
        results.append(earned)
    return results


def trained_values(sample: Sample, values: Any, where: str) -> Tensor:
    """Return a float64 copy of the entries at trained tokens. One number stands for all tokens."""
    if values is None:
        raise InputError(f"{where} is missing.")
    tensor, length = torch.as_tensor(values, dtype=torch.float64), len(sample.response)
    if tensor.shape not in ((), (length,)):
        raise InputError(f"{where} has shape {list(tensor.shape)} but the response has {length} tokens.")
    picked = tensor.expand(length)[sample.trained]
    if not picked.isfinite().all():
        raise InputError(f"{where} is not finite.")
    return picked


def unmask(sample: Sample, values: Tensor) -> Tensor:
    return torch.zeros(len(sample.response)).masked_scatter(sample.trained, values.float())


def _discounted_sums(values: Tensor, factor: float) -> Tensor:
    """`out[t] = values[t] + factor * out[t + 1]`, by doubling the horizon, so that no Python loop runs per token."""
    sums, horizon = values.clone(), 1
    while horizon < len(sums):
        sums[:-horizon] += factor**horizon * sums[horizon:]
        horizon *= 2
    return sums


def _check_count(samples: Sequence[Sample], values: Sequence[Any], name: str) -> None:
    if not samples or len(samples) != len(values):
        raise InputError(f"There are {len(samples)} samples and {len(values)} {name}. Give one for each, and not none.")


def _check_factors(**factors: float) -> None:
    for name, value in factors.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name}={value} must lie in [0, 1].")
