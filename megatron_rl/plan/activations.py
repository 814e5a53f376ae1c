"""Estimate the memory that a full micro-batch takes on one rank, with tokens spread evenly over the experts.

`make bench-counts` prints the estimate beside the peak that it counts.
"""

from megatron_rl.bridges.family import Family
from megatron_rl.config import WorkerConfig
from megatron_rl.kernels.varlen_attention import MOST_KEYS


def element_bytes(config: WorkerConfig) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4


def layer_bytes(config: WorkerConfig, family: Family, sparse: bool) -> int:
    """What a layer saves for its backward pass."""
    hf, parallel, size = family.hf, config.parallel, element_bytes(config)
    queries = family.attention_width  # and the outputs
    # And the values. Ranks that share a key-value head each hold it, and CP gathers those of the whole micro-batch.
    keys = queries * max(hf.num_key_value_heads, parallel.tp) // hf.num_attention_heads
    attention = queries + parallel.cp * keys + (queries // 2 + keys)  # the last is the input of the heads' norms
    # An MLP saves its gate, its up projection and their product. An expert also saves its copy of the token.
    mlp = 3 * hf.intermediate_size
    if sparse:
        mlp = family.top_k * (hf.hidden_size * parallel.etp + 3 * family.expert_width) + 3 * family.shared_width
    router = 8 * family.experts * sparse
    norms = 4 * size * _stream(config, family)  # the input and the output of each
    return config.packing.max_tokens * (size * (attention + mlp) + router) // parallel.tp + norms


def training_bytes(config: WorkerConfig, family: Family, layers: list[bool], stage: int, distills: bool = False) -> int:
    """The peak of a stage, once the pipeline is full. `layers` says which of its layers have experts."""
    parallel, size = config.parallel, element_bytes(config)
    waiting = parallel.pp - stage + (parallel.pp - 1) / parallel.vpp * (parallel.vpp > 1)
    each = {sparse: layer_bytes(config, family, sparse) for sparse in set(layers)}
    # The gradients of the layer at work. Flash attention has one for each gathered key and value under each query head.
    backward = max(each.values()) // 2 + size * MOST_KEYS * family.attention_width // parallel.tp
    if config.model.recompute == "full":
        kept, backward = len(layers) * size * _stream(config, family), backward + max(each.values())
    else:
        kept = sum(each[sparse] for sparse in layers)
    return int(waiting * kept) + max(backward, head_bytes(config, family, stage, distills))


def working_bytes(config: WorkerConfig, family: Family, layers: list[bool], stage: int) -> int:
    """The peak of a pass that keeps nothing: one layer, or on the last stage the output layer."""
    layer = max(layer_bytes(config, family, sparse) for sparse in set(layers))
    return max(layer, head_bytes(config, family, stage, distills=False))


def head_bytes(config: WorkerConfig, family: Family, stage: int, distills: bool) -> int:
    hf, parallel, size = family.hf, config.parallel, element_bytes(config)
    if stage < parallel.pp - 1 or config.model.head != "lm":
        return 0
    logits = min(config.packing.chunk_logits(config.device), config.packing.max_tokens * hf.vocab_size // parallel.tp)
    # A chunk in fp32, a teacher's, and the gradient's operand. The hidden states have two copies and an fp32 gradient.
    return logits * (4 + 4 * distills + size) + config.packing.max_tokens * hf.hidden_size * (4 + 3 * size)


def _stream(config: WorkerConfig, family: Family) -> int:
    """The entries of the residual stream on one rank."""
    ranks = config.parallel.tp if config.parallel.sequence_parallel else 1
    return config.packing.max_tokens * family.hf.hidden_size // ranks
