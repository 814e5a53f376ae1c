"""The parameters of SGLang's /generate, for sampling."""

import secrets
from collections.abc import Sequence
from typing import Any

from megatron_rl.rollout.base import Truncation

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
