"""A replica that the run would launch: its weights and cache on a GPU, and why SGLang could not start it."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.bridges.served_sizes import Demand, ServedSizes, ServerLayout
from megatron_rl.rollout.sglang.config import SGLangConfig
from megatron_rl.rollout.sglang.fp8 import fp8_matrices
from megatron_rl.rollout.sglang.quantization import launch_quantization

GIB = 1 << 30
# SGLang's own defaults. Without mem_fraction_static it chooses about this share.
_DEFAULTS = {"mem_fraction_static": 0.85, "swa_full_tokens_ratio": 0.8, "mamba_full_memory_ratio": 0.9}
_STATES_A_SEQUENCE = 5  # with its prefix cache, SGLang keeps up to this many recurrent states for a running request
# SGLang's share is of the memory that is free before it loads. Not measured: its CUDA context and NCCL buffers, and
# those that an offloaded rank keeps.
_OWN_CONTEXT, _RANKS_CONTEXT = 2 * GIB, 4 * GIB
_WAYS_OUT = {
    "attention heads": " Change tp or attention_dp.",
    "columns of an expert": " Raise ep.",
    "columns of the shared expert": " Lower tp, or set flags.moe_a2a_backend, under which each GPU has all of it.",
}


class Cache(NamedTuple):
    """Of one attention DP group. A sequence lives in one group."""

    tokens: int
    sequences: int


@dataclass(frozen=True)
class Replica:
    """`size` is the bytes of an entry in the model's dtype."""

    config: SGLangConfig
    path: str
    model: ServedSizes
    size: int
    gpu_gib: float

    def _flag(self, name: str) -> Any:
        return self.config.flags.get(name) or _DEFAULTS.get(name)

    def _count(self, name: str) -> int:
        """A flag that is a limit. SGLang also reads counts such as 200k, which set none here."""
        return int(value) if str(value := self._flag(name)).isdigit() else sys.maxsize

    @cached_property
    def layout(self) -> ServerLayout:
        """A checkpoint in block FP8 is served so unasked. Raise `InputError` if the servers could not hold FP8."""
        config, folder = self.config, locate(self.path, ["config.json"])
        flags = config.with_sizes(config.flags) | {"tp_size": config.tp}
        is_fp8 = launch_quantization(folder, config.flags, config.quantization)
        return ServerLayout.of_flags(flags, fp8_matrices(flags, folder) if is_fp8 else frozenset())

    @cached_property
    def weight_bytes(self) -> int:
        return self.model.weight_bytes(self.layout, self.size)

    @property
    def static_bytes(self) -> int:
        """The most that the weights and the cache take together."""
        return int(float(self._flag("mem_fraction_static")) * self.gpu_gib * GIB)

    @property
    def cache_bytes(self) -> int:
        contexts = _OWN_CONTEXT + _RANKS_CONTEXT * self.config.colocate
        return self.static_bytes - int(float(self._flag("mem_fraction_static")) * contexts) - self.weight_bytes

    @cached_property
    def cache(self) -> Cache:
        entries, room = self.model.cache_entries(self.layout), max(self.cache_bytes, 0)
        sequences = max(self._count("max_running_requests") // self.layout.attention_dp, 1)
        if entries.state:
            ratio, state = float(self._flag("mamba_full_memory_ratio")), entries.state * self.size
            states = self._count("max_mamba_cache_size") // self.layout.attention_dp
            if not self._flag("max_mamba_cache_size"):
                states = int(room * ratio / (1 + ratio)) // state
            room = max(room - states * state, 0)
            sequences = min(sequences, states // (1 if self._flag("disable_radix_cache") else _STATES_A_SEQUENCE))
        ratio = 1 if self._flag("disable_hybrid_swa_memory") else float(self._flag("swa_full_tokens_ratio"))
        size = 1 if str(self._flag("kv_cache_dtype")).startswith("fp8") else self.size
        tokens = int(room / max(size * (entries.full + ratio * entries.windowed), 1))
        return Cache(min(tokens, self._count("max_total_tokens")), sequences)

    def at_once(self, length: int) -> int:
        """Return how many sequences of this length the replica holds."""
        return self.layout.attention_dp * min(self.cache.tokens // length, self.cache.sequences)

    def layout_problems(self) -> Iterator[str]:
        config, model = self.config, self.model
        if config.ep > 1 and not model.has_experts:
            yield f"rollout.sglang.ep={config.ep} needs a model with experts. Remove it."
        if model.most_gpus and config.tp > model.most_gpus:
            yield f"rollout.sglang.tp={config.tp} is above the model's {model.most_gpus} experts, which SGLang refuses."
        unmet = (one for one in model.demands(self.layout) if one.size % (one.ranks * one.block))
        yield from dict.fromkeys(map(self._explain, unmet))

    def _explain(self, demand: Demand) -> str:
        what, count, axis, ranks, block = demand
        axis = "tp" if axis.startswith("tp") and ranks == self.config.tp else axis
        blocks = f" into whole FP8 blocks of {block}" if count % ranks == 0 else ""
        way_out = _WAYS_OUT.get(what, "")
        return f"rollout.sglang.{axis}={ranks} does not divide the model's {count} {what}{blocks}.{way_out}"

    def memory_problems(self, longest: int) -> Iterator[str]:
        weights, share = self.weight_bytes / GIB, (self.weight_bytes + self.cache_bytes) / GIB
        if self.cache_bytes <= 0:
            yield (
                f"With rollout.sglang.tp={self.config.tp}, a GPU holds {weights:.1f} GiB of weights in a share of "
                f"{share:.1f} GiB. Raise tp or flags.mem_fraction_static"
                f"{'' if self.layout.fp8 else ', or set quantization=fp8'}."
            )
        elif not self.at_once(longest):
            yield (
                f"A sampler's cache cannot hold one sequence of {longest:,} tokens: beside {weights:.1f} GiB of "
                f"weights, a GPU has {self.cache_bytes / GIB:.1f} GiB for {self.cache.tokens:,} tokens. Raise "
                "rollout.sglang.tp or flags.mem_fraction_static, or lower data.max_prompt_tokens or "
                "rollout.max_new_tokens."
            )
