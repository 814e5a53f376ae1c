"""Estimate the memory that a full micro-batch takes on one rank, with tokens spread evenly over the experts."""

from megatron_rl.bridges.family import Family
from megatron_rl.config import WorkerConfig
from megatron_rl.kernels.varlen_attention import MOST_KEYS

_HEAD_CHUNKS = 3  # fp32 chunks alive at once, at most: the logits, a teacher's, and the operand of the gradient


def element_bytes(config: WorkerConfig) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4


def layer_bytes(config: WorkerConfig, family: Family, sparse: bool) -> int:
    """What a layer saves for its backward pass. A norm saves two fp32 copies, or less where it is fused."""
    hf, parallel, size = family.hf, config.parallel, element_bytes(config)
    queries = family.attention_width  # and the outputs
    # And the values. Ranks that share a key-value head each hold it, and CP gathers those of the whole micro-batch.
    keys = queries * max(hf.num_key_value_heads, parallel.tp) // hf.num_attention_heads
    attention = size * (queries + parallel.cp * keys) + 4 * (queries + keys)  # the second for norms on each head
    if sparse:
        expert = size * (hf.hidden_size * parallel.etp + 5 * family.expert_width)
        mlp = 8 * family.experts + family.top_k * expert + size * 4 * family.shared_width
    else:
        mlp = size * 4 * hf.intermediate_size
    return config.packing.max_tokens * (attention + mlp) // parallel.tp + 2 * (8 + size) * _stream(config, family)


def training_bytes(config: WorkerConfig, family: Family, layers: list[bool], stage: int) -> int:
    """The peak of a stage, once the pipeline is full. `layers` says which of its layers have experts."""
    parallel = config.parallel
    waiting = parallel.pp - stage + (parallel.pp - 1) / parallel.vpp * (parallel.vpp > 1)
    each = {sparse: layer_bytes(config, family, sparse) for sparse in set(layers)}
    inputs = len(layers) * _stream(config, family) * element_bytes(config)
    kept = inputs if config.model.recompute == "full" else sum(each[sparse] for sparse in layers)
    gradients = max(each.values())  # of the layer at work
    # Flash attention's backward pass has a gradient for every gathered key and value, under each query head.
    gradients += element_bytes(config) * MOST_KEYS * family.attention_width // parallel.tp
    return int(waiting * kept) + working_bytes(config, family, layers, stage) + gradients


def working_bytes(config: WorkerConfig, family: Family, layers: list[bool], stage: int) -> int:
    """The peak of a pass that keeps nothing: one layer, and on the last stage the output layer."""
    hf, parallel = family.hf, config.parallel
    layer = max(layer_bytes(config, family, sparse) for sparse in set(layers))
    if stage < parallel.pp - 1 or config.model.head != "lm":
        return layer
    logits = min(config.packing.head_chunk_logits, config.packing.max_tokens * hf.vocab_size // parallel.tp)
    return layer + 4 * (_HEAD_CHUNKS * logits + hf.hidden_size * config.packing.max_tokens)  # and the input's gradient


def _stream(config: WorkerConfig, family: Family) -> int:
    """The entries of the residual stream on one rank."""
    ranks = config.parallel.tp if config.parallel.sequence_parallel else 1
    return config.packing.max_tokens * family.hf.hidden_size // ranks
