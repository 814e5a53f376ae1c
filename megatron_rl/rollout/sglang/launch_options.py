"""How many servers are launched, how large each is, and how long they are tried."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.bridges.served_sizes import has_attention_dp
from megatron_rl.config import Section
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.replicas import MAX_REPLICAS
from megatron_rl.weights.update import Seconds

MAX_TP = 1024
# Each option's flag, and then SGLang's other names for that flag.
_FLAGS = {
    "ep": ("ep_size", "ep", "expert_parallel_size"),
    "attention_dp": ("attn_dp_size", "attention_data_parallel_size"),
}


class LaunchOptions(Section):
    replicas: int = Field(default=1, gt=0, le=MAX_REPLICAS)
    """How many servers to launch."""
    tp: int = Field(default=1, gt=0, le=MAX_TP)
    """The GPUs of each launched server, which is its tensor parallel size. They may be on
    [several nodes](rollouts.md#large-replicas)."""
    ep: int = Field(default=1, gt=0, le=MAX_TP)
    """The expert parallel size of each launched server. It divides `tp`."""
    attention_dp: int = Field(default=1, gt=0, le=MAX_TP)
    """Into how many groups a launched server's GPUs split for attention, each with its own cache. It divides `tp`."""
    quantization: Literal["fp8"] | None = None
    """`fp8` launches servers with [block-FP8 weights](weight-updates.md#fp8-rollouts), as a checkpoint in that form
    does without it."""
    startup_timeout: Seconds = 3600.0
    """Seconds that a launched server may take to start."""
    max_relaunches: int = Field(default=5, ge=0, le=1_000_000)
    """How many times each launched server is [launched again](rollouts.md#when-a-replica-dies) after it has died."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for option in _FLAGS:
            if self.tp % (size := getattr(self, option)):
                raise ValueError(f"{option}={size} must divide tp={self.tp}, which counts all the GPUs of a replica.")
        return self

    def with_sizes(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return SGLang's flags with those for `ep` and `attention_dp`."""
        sized = dict(flags)
        for option, names in _FLAGS.items():
            if (size := getattr(self, option)) > 1:
                for name in flags.keys() & names:
                    raise InputError(f"{option}={size} and SGLang's flag {name} set the same thing. Remove the flag.")
                sized[names[0]] = size
        return sized

    def check_model(self, folder: Path) -> None:
        model_type = str(read_json(folder / "config.json").get("model_type"))
        if self.attention_dp > 1 and not has_attention_dp(model_type):
            raise InputError(
                f"SGLang's {model_type} has no attention DP, and would mix the requests of different ranks. "
                "Set attention_dp to 1, and use more replicas."
            )
