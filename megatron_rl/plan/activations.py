"""Estimate the memory that a full micro-batch takes on one rank, with tokens spread evenly over the experts."""

from megatron_rl.bridges.family import Family
from megatron_rl.config import WorkerConfig

_HEAD_CHUNKS = 3  # fp32 chunks alive at once: the logits, the probabilities and their gradient


def element_bytes(config: WorkerConfig) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4


def layer_bytes(config: WorkerConfig, family: Family, layer: int) -> int:
    """What a layer saves for its backward pass. A norm saves two fp32 copies, or less where it is fused."""
    hf, parallel, size = family.hf, config.parallel, element_bytes(config)
    queries = family.attention_width  # and the outputs
    # And the values. Ranks that share a key-value head each hold it, and CP gathers those of the whole micro-batch.
    keys = queries * max(hf.num_key_value_heads, parallel.tp) // hf.num_attention_heads
    attention = size * (queries + parallel.cp * keys) + 4 * (queries + keys)  # the second for norms on each head
    if family.sparse_layers[layer]:
        expert = size * (hf.hidden_size * parallel.etp + 5 * family.expert_width)
        mlp = 8 * family.experts + family.top_k * expert + size * 4 * family.shared_width
    else:
        mlp = size * 4 * hf.intermediate_size
    return config.packing.max_tokens * (attention + mlp) // parallel.tp + 2 * (8 + size) * _stream(config, family)


def training_bytes(config: WorkerConfig, family: Family, layers: list[int], stage: int) -> int:
    """The peak of a stage that holds `layers`, once the pipeline is full."""
    parallel = config.parallel
    waiting = parallel.pp - stage + (parallel.pp - 1) / parallel.vpp * (parallel.vpp > 1)
    each = [layer_bytes(config, family, layer) for layer in layers]
    inputs = len(layers) * _stream(config, family) * element_bytes(config)
    kept = inputs if config.model.recompute == "full" else sum(each)
    return int(waiting * kept) + working_bytes(config, family, layers, stage) + max(each)  # the last: its gradients


def working_bytes(config: WorkerConfig, family: Family, layers: list[int], stage: int) -> int:
    """The peak of a pass that keeps nothing: one layer, and on the last stage the output layer."""
    hf, parallel = family.hf, config.parallel
    layer = max(layer_bytes(config, family, layer) for layer in layers)
    if stage < parallel.pp - 1 or config.model.head != "lm":
        return layer
    logits = min(config.packing.head_chunk_logits, config.packing.max_tokens * hf.vocab_size // parallel.tp)
    gradients = hf.hidden_size * (hf.vocab_size // parallel.tp + config.packing.max_tokens)  # of weight and input
    return layer + 4 * (_HEAD_CHUNKS * logits + gradients)


def _stream(config: WorkerConfig, family: Family) -> int:
    """The entries of the residual stream on one rank."""
    ranks = config.parallel.tp if config.parallel.sequence_parallel else 1
    return config.packing.max_tokens * family.hf.hidden_size // ranks
