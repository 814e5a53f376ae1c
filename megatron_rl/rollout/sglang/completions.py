"""The body and the reply of SGLang's /generate, for sampling."""

import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megatron_rl.errors import RolloutError
from megatron_rl.rollout.base import Completion, Truncation
from megatron_rl.rollout.sglang.server import Server

# Spelled out, since the server would otherwise take them from the model's generation_config.json.
_WHOLE_DISTRIBUTION = {"top_p": 1.0, "top_k": -1, "min_p": 0.0}
_WHOLE_DISTRIBUTION |= {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def sampling_params(
    count: int, max_new_tokens: int, temperature: float, truncation: Truncation | None, stops: Sequence[int]
) -> dict[str, Any]:
    given = {"n": count, "max_new_tokens": max_new_tokens, "temperature": temperature}
    if truncation:
        given |= {"top_k": int(truncation.top_k) or -1, "top_p": float(truncation.top_p)}
    return {**_WHOLE_DISTRIBUTION, **given, "stop_token_ids": list(stops), "ignore_eos": not stops}


def fresh_seed() -> dict[str, int]:
    """It comes from the system, so that no restart and no seeding of Python's generator can repeat it."""
    return {"sampling_seed": secrets.randbits(63)}


def read_completion(
    server: Server, reply: Any, prompt_tokens: int, routes: tuple[int, int] | None, *, is_truncated: bool = False
) -> Completion:
    """Args:
    reply: One completion, as `decode` returns it.
    prompt_tokens: How many the prompt has, from the first whose routes were asked for.
    routes: The model's layers and top k, if routes were asked for.
    is_truncated: Whether it was drawn under a `Truncation`, and so without log-probs.
    """
    meta, tokens = reply["meta_info"], reply["output_ids"]
    if (reason := meta["finish_reason"])["type"] not in ("stop", "length"):
        raise RolloutError(f"{server.url} did not finish a response: {server.quote(reason)}.")
    logprobs, scored = meta["output_token_logprobs"]
    if is_truncated:
        logprobs = [math.nan] * len(tokens)
    elif scored != tokens or not np.isfinite(np.array(logprobs, dtype=float)).all():
        raise RolloutError(f"{server.url} did not give a finite log-prob for each token that it sampled.")
    routed = None
    if routes is not None:
        flat, shape = meta["routed_experts"], (prompt_tokens + len(tokens) - 1, *routes)
        if flat.size != np.prod(shape):
            raise RolloutError(f"{server.url} gave {flat.size} routed experts, for a shape of {list(shape)}.")
        routed = torch.from_numpy(flat.reshape(shape))
    version = str(meta["weight_version"])
    return Completion(
        tokens=tokens,
        logprobs=logprobs,
        stop_reason=reason["type"],
        weight_version=int(version) if version.isdigit() else 0,  # a server starts at "default"
        routed_experts=routed,
    )
