"""What a trainer needs of a sampler."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.rollout.stops import Stop, check_stop


@dataclass(frozen=True, kw_only=True)
class Completion:
    """Attributes:
    tokens: Exactly what was sampled. A stop token is included if it was drawn, and never added.
    logprobs: Of each token, under the distribution that it was drawn from. NaN under a `Truncation`.
    weight_version: Of the first token.
    routed_experts: If asked for, the experts that the prompt and the response went to, as a `Sample` takes them.
    updates: For each weight update that interrupted the response, the index of the next token and its version.
    """

    tokens: list[int]
    logprobs: list[float]
    stop_reason: Literal["stop", "length"]
    weight_version: int
    routed_experts: Tensor | None = None
    updates: tuple[tuple[int, int], ...] = ()

    @property
    def token_versions(self) -> list[int]:
        """The weight version that drew each token."""
        versions = [self.weight_version] * len(self.tokens)
        for start, version in self.updates:
            versions[start:] = [version] * (len(versions) - start)
        return versions


def version_fields(starts: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """Return a `Completion`'s `weight_version` and `updates`, from the version at the start of each run of tokens."""
    first, *later = (next(run) for _, run in groupby(starts, key=operator.itemgetter(1)))
    return {"weight_version": first[1], "updates": tuple(later)}


@dataclass(frozen=True, kw_only=True)
class Truncation:
    """Draw only from the likeliest tokens, for evaluation.

    That would bias every ratio against the trainer's log-probs. So the completions' log-probs are NaN, and a worker
    refuses a sample that carries them.

    Attributes:
        top_k: How many tokens are kept. 1 is greedy decoding, and 0 or -1 keeps all.
        top_p: The least probability that the kept tokens have together, after the temperature.
    """

    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k, least=-1)
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p={self.top_p} must be above 0 and at most 1.")


def truncation_option(truncation: Truncation | None) -> dict[str, Any]:
    """An engine that is never asked to truncate need not know the keyword."""
    return {"truncation": truncation} if truncation else {}


def stop_option(stop: Stop) -> dict[str, Any]:
    """An engine that is never given a stop string need not know the keyword."""
    return {"stop": strings} if (strings := check_stop(stop)) else {}


class RolloutEngine(ABC):
    """Samples from the whole distribution, unless a call brings a `Truncation`.

    Attributes:
        temperature: For calls that give none. `update_weights` sets it to the worker's.
        true_on_policy: Whether the engine runs [the trainer's exact kernels](true-on-policy.md).
        quantization: `fp8` if the engine samples from [block-FP8 weights](weight-updates.md#fp8-rollouts).
    """

    temperature: float = 1.0
    true_on_policy: bool = False
    quantization: str | None = None
    max_samples_per_prompt = 65_536

    @abstractmethod
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        samples_per_prompt: int = 1,
        max_new_tokens: int,
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        return_routes: bool = False,
        truncation: Truncation | None = None,
    ) -> list[list[Completion]]:
        """Return a list of completions for each prompt.

        Args:
            stop_token_ids: Defaults to the model's own.
            stop: A response ends on the token that completes one of these texts.
        """

    async def complete(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        return_routes: bool = False,
        affinity: int | None = None,
        truncation: Truncation | None = None,
    ) -> Completion:
        """One completion, for a coroutine. Unless an engine does better, these run one at a time.

        Args:
            affinity: Calls with the same number go to the same replica, and so find each other's prefixes cached.
        """
        return self.generate(
            [prompt],
            max_new_tokens=max_new_tokens,
            temperature=self._or_default(temperature),
            stop_token_ids=stop_token_ids,
            return_routes=return_routes,
            **stop_option(stop),
            **truncation_option(truncation),
        )[0][0]

    @staticmethod
    def gap_share(trainer_dtype: str, engine_dtype: str) -> float:
        """Return the mean gap that rounding explains, as a share of the log-probs' own deviation.

        Unrelated weights give about 1. `engine_dtype` is `fp8` for an engine with that `quantization`.
        """
        if engine_dtype == "fp8":  # benchmarks/fp8_gap.py: right weights give up to 0.33, and wrong scales over 1
            return 0.6
        return 0.005 if trainer_dtype == engine_dtype == "float32" else 0.25

    def _or_default(self, temperature: float | None) -> float:
        return self.temperature if temperature is None else temperature

    async def _complete_with_later_routes(self, prompt: Sequence[int], known: int, **options: Any) -> Completion:
        """Like `complete` with `return_routes`, less the first `known` rows. An engine may spare itself those."""
        whole = await self.complete(prompt, return_routes=True, **options)
        if whole.routed_experts is None:
            return whole
        return replace(whole, routed_experts=torch.as_tensor(whole.routed_experts)[known:])

    @abstractmethod
    def load_weights(self, buckets: Iterable[Mapping[str, Tensor]], *, version: int) -> None:
        """Replace all the weights, from the stream that `export_weights` yields."""


def check_count(name: str, value: Any, most: float = math.inf, least: int = 1) -> int:
    try:
        if not isinstance(value, bool) and least <= operator.index(value) <= most:
            return operator.index(value)
    except TypeError:
        pass
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    raise InputError(f"{name}={value!r:.40} must be a whole number {span}.")


def check_request(
    prompts: Sequence[Sequence[int]], vocab_size: int, samples_per_prompt: int, max_new_tokens: Any, temperature: float
) -> list[int]:
    """Return each prompt's limit of new tokens."""
    check_count("samples_per_prompt", samples_per_prompt, RolloutEngine.max_samples_per_prompt)
    if not 0 < temperature < math.inf:
        raise InputError(f"temperature={temperature} must be positive. To be greedy, pass Truncation(top_k=1).")
    for index, prompt in enumerate(prompts):
        ids = np.asarray(prompt.cpu() if isinstance(prompt, Tensor) else prompt)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iuf" or not 0 <= ids.min() <= ids.max() < vocab_size:
            raise InputError(f"prompts[{index}] must hold at least one token id, all from 0 to {vocab_size - 1}.")
    if not np.iterable(max_new_tokens):
        return [check_count("max_new_tokens", max_new_tokens)] * len(prompts)
    limits = [check_count(f"max_new_tokens[{index}]", limit) for index, limit in enumerate(max_new_tokens)]
    if len(limits) != len(prompts):
        raise InputError(f"max_new_tokens has {len(limits)} limits for {len(prompts)} prompts. Give one for each.")
    return limits
