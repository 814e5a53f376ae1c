"""How SGLang 1.0.1 divides a model over the GPUs of a server: the bytes on each, and what the sizes must divide.

Routed experts are spread over all the GPUs, whatever `ep` is. Attention, its cache and the embedding are divided only
within an attention DP group, so each group has a copy.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor

from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.rule_table import RuleTable
from megatron_rl.bridges.specs.base import AttentionSpec
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.bridges.specs.latent import LatentSpec

Part = Literal["attention", "dense", "shared", "experts", "embedding", "head", "whole"]
_Key = tuple[Part, str, int | None]  # with the rule's name and the layer
_FP8_BLOCK = 128
_FP8_BYTES = 1 + 4 / _FP8_BLOCK**2  # with a block's fp32 scale
_VOCABULARY_PADDING = 64
_PREFIXES: dict[str, Part] = {
    "self_attention.": "attention",
    "mlp.experts.": "experts",
    "mlp.shared_experts.": "shared",
}
# SGLang divides their attention over all the GPUs, also when those are given different requests.
_NO_ATTENTION_DP = ("llama", "mistral", "mixtral", "qwen2", "granitemoe", "gemma3", "gemma4")
_WHOLE_EMBEDDING_UNDER_DP = ("qwen3_5",)
_KEEP_WHOLE_WINDOWS = ("gemma3",)
_NEED_AN_EXPERT_A_GPU = ("deepseek", "glm", "kimi", "minimax", "qwen2_moe", "qwen3_next", "qwen3_5")


class ServerLayout(NamedTuple):
    """Attributes:
    fp8: The checkpoint's names of the matrices that are in block FP8.
    whole_dense: Whether each GPU has all of the dense MLPs.
    whole_shared: Likewise for the shared experts.
    head_in_groups: Whether each attention DP group has a copy of the output layer.
    """

    tp: int
    ep: int = 1
    attention_dp: int = 1
    fp8: frozenset[str] = frozenset()
    whole_dense: bool = False
    whole_shared: bool = False
    head_in_groups: bool = False

    @classmethod
    def of_flags(cls, flags: Mapping[str, Any], fp8: frozenset[str]) -> Self:
        """`flags` are SGLang's, with `tp_size`. An all-to-all backend gives each GPU whole experts."""

        def size(*names: str) -> int:
            return next((int(flags[name]) for name in names if flags.get(name)), 1)

        all_to_all = flags.get("moe_a2a_backend") not in (None, "none")
        return cls(
            tp=size("tp_size"),
            ep=size("tp_size") if all_to_all else size("ep_size", "ep", "expert_parallel_size"),
            attention_dp=size("attn_dp_size", "attention_data_parallel_size"),
            fp8=fp8,
            whole_dense=size("moe_dense_tp_size", "tp_size") == 1,
            whole_shared=all_to_all,
            head_in_groups=bool(flags.get("enable_dp_lm_head")),
        )

    @property
    def attention_tp(self) -> int:
        return max(self.tp // self.attention_dp, 1)


class CacheEntries(NamedTuple):
    """On one GPU, in entries of the model's dtype.

    Attributes:
        full: For each token, in the layers that keep every key.
        windowed: For each token, in the layers that have a smaller pool of their own.
        state: For each sequence, in the recurrent layers.
    """

    full: int
    windowed: int
    state: int


class Demand(NamedTuple):
    """`size` must be a multiple of `ranks * block`. `axis` names the size that `ranks` is."""

    what: str
    size: int
    axis: Literal["tp", "ep", "tp / attention_dp", "tp / ep"]
    ranks: int
    block: int = 1


def has_attention_dp(model_type: str) -> bool:
    return model_type.removesuffix("_text") not in _NO_ATTENTION_DP


class ServedSizes:
    def __init__(self, family: Family, parameters: Iterable[tuple[str, Tensor]]) -> None:
        self._family, self._hf = family, family.hf
        self._specs = [] if isinstance(family, AutoFamily) else family.layer_specs
        self._attentions = Counter(spec.attention for spec in self._specs)
        self._rules = None if isinstance(family, AutoFamily) else RuleTable(family)
        self._entries: Counter[_Key] = Counter()
        for name, weight in parameters:
            self._entries[self._key(name)] += weight.numel()
        self._keys = cache(lambda names: set(map(self._key, names)))

    def _key(self, name: str) -> _Key:
        if self._rules is None:  # then a weight that is neither an expert's nor an MLP's counts as the attention's
            part: Part = "experts" if "experts." in name else "dense" if "mlp." in name else "attention"
            return part, "layer" * ("layers." in name), None
        rule, layer = self._rules.of_tensor(name)
        if rule.dim is None and not rule.per_expert:
            return "whole", rule.name, layer
        if layer is None:
            return "embedding" if rule.place == "embedding" else "head", rule.name, None
        return (
            next((part for start, part in _PREFIXES.items() if rule.name.startswith(start)), "dense"),
            rule.name,
            layer,
        )

    def _is_fp8(self, layout: ServerLayout, part: Part) -> bool:
        return any(key[0] == part for key in self._keys(layout.fp8))

    @property
    def has_experts(self) -> bool:
        return any(key[0] == "experts" for key in self._entries)

    @property
    def most_gpus(self) -> int | None:
        return (self._family.experts or None) if self._family.model_type.startswith(_NEED_AN_EXPERT_A_GPU) else None

    def weight_bytes(self, layout: ServerLayout, size: int) -> int:
        """On one GPU. `size` is that of an entry that is not in FP8."""
        hf, tp, within, fp8 = self._hf, layout.tp, layout.attention_tp, self._keys(layout.fp8)
        is_whole = layout.attention_dp > 1 and self._family.model_type.startswith(_WHOLE_EMBEDDING_UNDER_DP)
        ranks: dict[Part, int] = {
            "attention": within,
            "dense": 1 if layout.whole_dense else tp,
            "shared": 1 if layout.whole_shared else tp,
            "experts": tp,
            "embedding": 1 if is_whole else within,
            "head": within if layout.head_in_groups else tp,
            "whole": 1,
        }
        held = sum(count * (_FP8_BYTES if key in fp8 else size) / ranks[key[0]] for key, count in self._entries.items())
        matrix = _FP8_BYTES if self._is_fp8(layout, "attention") else size
        for spec, layers in self._attentions.items():
            if isinstance(spec, GroupedQuerySpec):  # GPUs that share a key-value head each hold it
                _, groups, width = spec.shape(hf)
                keys_values = sum(spec.parts(hf)[1:]) * width * hf.hidden_size
                held += layers * matrix * keys_values * (1 / min(within, groups) - 1 / within)
            elif isinstance(spec, LatentSpec):  # decoding has a copy of the keys' and values' up projection
                heads = hf.num_attention_heads / within
                held += layers * size * hf.kv_lora_rank * heads * (hf.qk_nope_head_dim + hf.v_head_dim)
        return int(held)

    def cache_entries(self, layout: ServerLayout) -> CacheEntries:
        hf, within = self._hf, layout.attention_tp
        if isinstance(self._family, AutoFamily):
            return CacheEntries(_any_cache(self._family, within), 0, 0)
        full = windowed = state = 0
        for spec, layers in self._attentions.items():
            costs = spec.costs(hf)
            each = layers * costs.cached // _cache_ranks(spec, self._family, within)
            has_window = isinstance(spec, GroupedQuerySpec) and spec.window is not None
            full, windowed = full + each * (not has_window), windowed + each * has_window
            state += layers * costs.state // within
        if not full or self._family.model_type.startswith(_KEEP_WHOLE_WINDOWS):
            return CacheEntries(full + windowed, 0, state)
        return CacheEntries(full, windowed, state)

    def demands(self, layout: ServerLayout) -> Iterator[Demand]:
        """`served_fp8` has those of FP8's blocks."""
        family, hf, tp, within = self._family, self._hf, layout.tp, layout.attention_tp
        kinds = {spec.mlp for spec in self._specs}
        yield from (Demand(what, count, "tp / attention_dp", within) for what, count in self._heads(within))
        padded = -(-hf.vocab_size // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        if not layout.head_in_groups:
            yield Demand("rows of the padded vocabulary", padded, "tp", tp)
        if "dense" in kinds and not layout.whole_dense:
            yield Demand("columns of a dense MLP", hf.intermediate_size, "tp", tp)
        if "experts" in kinds:
            yield Demand("experts", family.experts, "ep", layout.ep)
            yield Demand("columns of an expert", family.expert_width, "tp / ep", max(tp // layout.ep, 1))
            if family.shared_width and not layout.whole_shared:
                # Without EP, SGLang may store it with the routed experts, whose kernel takes parts of blocks.
                block = _FP8_BLOCK if layout.ep > 1 and self._is_fp8(layout, "shared") else 1
                yield Demand("columns of the shared expert", family.shared_width, "tp", tp, block)

    def _heads(self, within: int) -> Iterator[tuple[str, int]]:
        if isinstance(self._family, AutoFamily):
            yield "attention heads", self._family.options.get("num_attention_heads") or 0
        for spec in self._attentions:
            if isinstance(spec, GroupedQuerySpec):
                heads, groups, _ = spec.shape(self._hf)
                yield "attention heads", heads
                if within % groups:
                    yield "key-value heads", groups
            else:
                yield from spec.divided_by_tp(self._hf, within).items()


def _cache_ranks(spec: AttentionSpec, family: Family, within: int) -> int:
    """MLA's latent serves all heads, so every GPU of a group has all of it."""
    if isinstance(spec, GroupedQuerySpec):
        return min(within, spec.shape(family.hf)[1])
    return 1 if isinstance(spec, LatentSpec) else within


def _any_cache(family: AutoFamily, within: int) -> int:
    options, layers = family.options, family.hf.num_hidden_layers
    if latent := options.get("kv_lora_rank"):
        return layers * (latent + (options.get("qk_rope_head_dim") or 0))
    heads = options.get("num_attention_heads") or 1
    width = options.get("head_dim") or family.hf.hidden_size // heads
    return layers * 2 * width * max((options.get("num_key_value_heads") or heads) // within, 1)
