"""Estimate the memory that a full micro-batch takes on one rank, with tokens spread evenly over the experts.

`make bench-counts` prints the estimate beside the peak that it counts.
"""

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.specs.base import NoAttention
from megatron_rl.config import WorkerConfig
from megatron_rl.kernels.varlen_attention import MOST_KEYS


def element_bytes(config: WorkerConfig) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4


def layer_bytes(config: WorkerConfig, family: Family, layer: LayerSpec) -> int:
    """What a layer saves for its backward pass."""
    hf, parallel, size, matrices = family.hf, config.parallel, element_bytes(config), family.mlp_spec.matrices
    costs = layer.attention.costs(hf, parallel.tp)
    attention = size * (costs.saved + parallel.cp * costs.gathered)
    # An MLP saves its gate, its up projection and their product. An expert also saves its copy of the token.
    mlp = size * matrices * hf.intermediate_size if layer.mlp == "dense" else 0
    if layer.mlp == "experts":
        routed = (family.mlp_spec.latent or hf.hidden_size) * parallel.etp + matrices * family.expert_width
        mlp = size * (family.top_k * routed + matrices * family.shared_width) + 8 * family.experts  # and the router
    # A norm before a block saves its input and its output, and one after a block only its input.
    blocks = (not isinstance(layer.attention, NoAttention)) + (layer.mlp != "none")
    streams = blocks * (2 + layer.post_norms) + 4 * (layer.post_norms and layer.mlp == "experts")
    tokens = config.packing.max_tokens
    return tokens * attention + tokens * mlp // parallel.tp + streams * size * _stream(config, family)


def training_bytes(
    config: WorkerConfig, family: Family, layers: list[LayerSpec], stage: int, distills: bool = False
) -> int:
    """The peak of a stage with these layers, once the pipeline is full."""
    parallel, size = config.parallel, element_bytes(config)
    waiting = parallel.pp - stage + (parallel.pp - 1) / parallel.vpp * (parallel.vpp > 1)
    each = {layer: layer_bytes(config, family, layer) for layer in set(layers)}
    # The gradients of the layer at work. Flash attention has one for each gathered key and value under each query head.
    widest = max((costs.pair for layer in each if not (costs := layer.attention.costs(family.hf)).scan), default=0)
    backward = max(each.values()) // 2 + size * MOST_KEYS * widest // parallel.tp
    if config.model.recompute == "full":
        # A layer with an indexer also keeps its choice of keys, in 4 bytes each.
        chosen = sum(costs.most_keys or 0 for layer in layers if (costs := layer.attention.costs(family.hf)).scan)
        kept = len(layers) * size * _stream(config, family) + 4 * chosen * config.packing.max_tokens // parallel.tp
        backward += max(each.values())
    else:
        kept = sum(each[layer] for layer in layers)
    return int(waiting * kept) + max(backward, head_bytes(config, family, stage, distills))


def working_bytes(config: WorkerConfig, family: Family, layers: list[LayerSpec], stage: int) -> int:
    """The peak of a pass that keeps nothing: one layer, or on the last stage the output layer."""
    largest = max(layer_bytes(config, family, layer) for layer in set(layers))
    return max(largest, head_bytes(config, family, stage, distills=False))


def head_bytes(config: WorkerConfig, family: Family, stage: int, distills: bool) -> int:
    hf, parallel, size = family.hf, config.parallel, element_bytes(config)
    if stage < parallel.pp - 1 or config.model.head != "lm":
        return 0
    logits = min(config.packing.chunk_logits(config.device), config.packing.max_tokens * hf.vocab_size // parallel.tp)
    # A chunk in fp32, a teacher's, and the gradient's operand. The hidden states have two copies and an fp32 gradient.
    chunks = 1 + distills + (family.logit_cap is not None)  # a cap keeps one more for its gradient
    return logits * (4 * chunks + size) + config.packing.max_tokens * hf.hidden_size * (4 + 3 * size)


def _stream(config: WorkerConfig, family: Family) -> int:
    """The entries of the residual stream on one rank."""
    ranks = config.parallel.tp if config.parallel.sequence_parallel else 1
    return config.packing.max_tokens * family.hf.hidden_size // ranks
