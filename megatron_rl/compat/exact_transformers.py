"""Run one transformers model (Llama, Qwen3 or Qwen3-MoE) on the exact kernels, for True On-Policy mode.

Only that model's modules change. They read their weights at each call, so a backend may swap those in between.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.kernels.copies import add_copies, make_copies, reorder
from megatron_rl.kernels.exact.experts import choose_experts, sort_by_expert
from megatron_rl.kernels.exact.interface import ExactKernels, Sequences, Split
from megatron_rl.kernels.exact.rope import rope_frequencies
from megatron_rl.kernels.exact_layers import exact_grouped_linear, router_factors
from megatron_rl.kernels.layer_passes import Copies, Norm, Rope
from megatron_rl.kernels.norm_rope import rms_norm, rotate
from megatron_rl.kernels.router import router_logits
from megatron_rl.kernels.sets import KernelSet
from megatron_rl.kernels.swiglu import swiglu

_PADDED_ATTENTION = "megatron_rl_exact"


def use_exact_layers(model: Any, kernels: KernelSet) -> None:
    """Replace the forward pass of every layer below the output layer. The model stays differentiable.

    Attention still calls the function that the model's config names, which must be an exact one too.

    Args:
        model: A causal language model whose config has passed `check_coverage`, or its decoder.
        kernels: Chosen with `true_on_policy`.
    """
    layers, decoder = _Layers(kernels), model.base_model
    frequencies = rope_frequencies(model.config.rope_parameters, decoder.layers[0].self_attn.head_dim)
    decoder.rotary_emb.forward = partial(layers.rotation, frequencies)
    kinds: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), partial(layers.linear, None)),
        **dict.fromkeys(("o_proj", "down_proj"), partial(layers.linear, Split())),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm"), layers.norm),
        "self_attn": _attention,
        "mlp": layers.mlp,
        "gate": layers.router,
        "experts": layers.experts,
    }
    for name, module in decoder.named_modules():
        if forward := kinds.get(name.rpartition(".")[2]):
            module.forward = partial(forward, module)


def use_exact_sampling(model: Any, kernels: KernelSet) -> None:
    """`use_exact_layers`, with attention over a left-padded cache and with fp32 logits. Nothing gets a gradient."""
    from transformers import AttentionInterface

    use_exact_layers(model, kernels)
    AttentionInterface.register(_PADDED_ATTENTION, _padded_attention)
    model.set_attn_implementation(_PADDED_ATTENTION)
    exact = _Layers(kernels).exact
    model.base_model.register_forward_pre_hook(partial(_index_padded_rows, exact), with_kwargs=True)
    model.lm_head.forward = partial(_logits, exact, model.lm_head)


class _Layers:
    def __init__(self, kernels: KernelSet) -> None:
        assert kernels.exact is not None
        self.kernels, self.exact, self.passes = kernels, kernels.exact, kernels.layers

    def linear(self, split: Split | None, module: Any, hidden: Tensor) -> Tensor:
        return _Product.apply(hidden.flatten(0, -2), module.weight, self.exact, split).unflatten(0, hidden.shape[:-1])

    def norm(self, module: Any, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, Norm(module.weight, module.variance_epsilon), self.passes)

    def rotation(self, frequencies: Tensor, hidden: Tensor, position_ids: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function in place of the fp32 tables, which `fully_shard` would cast as they enter a layer."""
        positions = position_ids.expand(hidden.shape[:2]).flatten().contiguous()
        rope = Rope(*self.exact.rope_tables(positions, frequencies.to(hidden.device, non_blocking=True)))
        return lambda heads: rotate(heads.flatten(0, 1), rope, self.passes).view(heads.shape)

    def mlp(self, module: Any, hidden: Tensor) -> Tensor:
        if not hasattr(module, "experts"):
            both = torch.cat([module.gate_proj(hidden), module.up_proj(hidden)], -1)
            return module.down_proj(swiglu(both, self.passes))
        tokens = hidden.flatten(0, -2)
        _, factors, chosen = module.gate(tokens)
        return module.experts(tokens, chosen, factors).view(hidden.shape)

    def router(self, module: Any, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = router_logits(tokens, module.weight, self.kernels)
        chosen = choose_experts(scores.detach(), module.top_k)
        return scores, router_factors(self.exact, scores, chosen, module.norm_topk_prob), chosen

    def experts(self, module: Any, tokens: Tensor, chosen: Tensor, factors: Tensor) -> Tensor:
        """`run_experts`, with gradients."""
        (pairs, ends, places), top_k = sort_by_expert(chosen, module.num_experts), chosen.shape[1]
        copies = Copies(pairs // top_k, places.flatten(), torch.arange(len(tokens) + 1, device=tokens.device) * top_k)
        product = partial(exact_grouped_linear, self.exact, ends=ends, passes=self.passes)
        both = product(make_copies(tokens, copies, self.passes), module.gate_up_proj, split=None)
        hidden = swiglu(both, self.passes, reorder(factors.flatten(), pairs))
        return add_copies(product(hidden, module.down_proj, split=Split()), copies, self.passes)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, exact: ExactKernels, split: Split | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return exact.linear(rows, weight, split=split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ rows if ctx.needs_input_grad[1] else None, None, None


def _attention(
    module: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The family's own rotates with a function of its module, which all its models share."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    query, key, value = (
        project(hidden_states).unflatten(2, (-1, module.head_dim))
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    query, key, value = (one.transpose(1, 2) for one in (position_embeddings(query), position_embeddings(key), value))
    for name in ("cache", "past_key_values"):  # transformers has renamed this argument
        if (cache := options.pop(name, None)) is not None:
            key, value = cache.update(key, value, module.layer_idx)
    attend = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation]
    output, _ = attend(module, query, key, value, attention_mask, dropout=0.0, scaling=module.scaling, **options)
    return module.o_proj(output.flatten(2)), None


def _index_padded_rows(exact: ExactKernels, decoder: Any, args: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Pass `_padded_attention` its options. A row's padding is one sequence, and its tokens are a second."""
    inputs, mask = options["input_ids"], options.get("attention_mask")
    mask = torch.ones_like(inputs) if mask is None else mask
    (rows, width), queries, tokens = mask.shape, inputs.shape[1], mask.sum(1)
    asking, first = tokens.clamp(max=queries), torch.arange(rows, device=mask.device) * width

    def in_turn(of_padding: Tensor, of_tokens: Tensor) -> Tensor:
        return torch.stack([of_padding, of_tokens], 1).flatten()

    sequences = Sequences(
        query_edges=F.pad(in_turn(queries - asking, asking).cumsum(0), (1, 0)),
        key_starts=in_turn(first, first + width - tokens),
        key_counts=in_turn(width - tokens, tokens),
        key_rows=torch.arange(rows * width, device=mask.device),
    )
    return args, options | {"exact": exact, "sequences": sequences}


def _padded_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    operands = (one.transpose(1, 2).flatten(0, 1) for one in (query, key, value))
    output, _ = options["exact"].attention(*operands, options["sequences"], scaling)
    return output.unflatten(0, (len(query), -1)), None


def _logits(exact: ExactKernels, module: Any, hidden: Tensor) -> Tensor:
    return exact.linear(hidden.flatten(0, -2), module.weight, dtype=torch.float32).unflatten(0, hidden.shape[:-1])
