"""Whether a parallel layout fits a model, worked out from its config alone."""

import functools
from itertools import pairwise

from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.specs.sparse import SparseSpec
from megatron_rl.config import ParallelConfig
from megatron_rl.errors import InputError


def check_layout(parallel: ParallelConfig, family: Family) -> None:
    """Raise one error that lists everything that does not fit."""
    if isinstance(family, AutoFamily):  # it has only data parallelism, which fits every model
        return
    hf, problems = family.hf, []

    def must_divide(option: str, count: int, what: str) -> None:
        if count % (size := getattr(parallel, option)):
            fitting = " or ".join(f"{option}={n}" for n in range(1, min(count, 16) + 1) if count % n == 0)
            problems.append(f"parallel.{option}={size} does not divide the model's {count} {what}. Use {fitting}.")

    kinds = dict.fromkeys(spec.attention for spec in family.layer_specs)
    for what, count in dict.fromkeys(item for kind in kinds for item in kind.divided_by_tp(hf, parallel.tp).items()):
        must_divide("tp", count, what)
    if any(spec.mlp == "dense" for spec in family.layer_specs):
        must_divide("tp", hf.intermediate_size, "feed-forward units")
    if parallel.pp * parallel.vpp > hf.num_hidden_layers:
        problems.append(
            f"parallel.pp={parallel.pp} x parallel.vpp={parallel.vpp} is more than the model's "
            f"{hf.num_hidden_layers} layers. Every chunk needs one."
        )
    elif parallel.pp * parallel.vpp > (starts := len(_chunk_starts(family))):
        problems.append(
            f"parallel.pp={parallel.pp} x parallel.vpp={parallel.vpp} is more than the model's {starts} layers with an "
            "indexer (indexer_types). Every chunk must start with one, since the other layers reuse its choice of keys."
        )
    if parallel.vpp > 1 and parallel.pp == 1:
        problems.append(f"parallel.vpp={parallel.vpp} needs pp > 1.")
    if parallel.cp > 1 and any(spec.attention.cp_cut == "nowhere" for spec in family.layer_specs):
        problems.append(f"parallel.cp={parallel.cp} must be 1: the model's attention cannot be cut between ranks.")

    if family.experts:
        must_divide("ep", family.experts, "experts")
        must_divide("etp", family.expert_width, "units per expert")
        if family.mlp_spec.bias:
            must_divide("etp", family.mlp_spec.latent or hf.hidden_size, "entries in an expert's output bias")
        must_divide("tp", family.shared_width, "units in the shared expert")
        if (stage := parallel.tp * parallel.cp * parallel.dp) % (parallel.ep * parallel.etp):
            problems.append(
                f"parallel.ep={parallel.ep} x parallel.etp={parallel.etp} does not divide tp x cp x dp = {stage}, "
                "the ranks of one pipeline stage. Raise dp or lower ep."
            )
        if parallel.tp > 1 and not parallel.sequence_parallel:
            problems.append("A model with experts needs parallel.sequence_parallel=True when tp > 1.")
    elif parallel.ep > 1 or parallel.etp > 1:
        problems.append(
            f"parallel.ep={parallel.ep} and parallel.etp={parallel.etp} must be 1: the model has no experts."
        )
    if problems:
        raise InputError("\n".join(problems))


def chunk_layers(family: Family, chunks: int) -> list[int]:
    """Return how many of the model's layers each pipeline chunk has."""
    layers, starts = family.hf.num_hidden_layers, _chunk_starts(family)
    if len(starts) == layers:
        return split_layers(layers, chunks)
    return list(_split_runs(tuple(stop - start for start, stop in pairwise([*starts, layers])), chunks))


def _chunk_starts(family: Family) -> list[int]:
    """Return the layers that need only the hidden states of the layer before, which is all that a pipeline sends."""
    kinds = enumerate(spec.attention for spec in family.layer_specs)
    return [index for index, kind in kinds if not (isinstance(kind, SparseSpec) and kind.layers_back)]


@functools.cache
def _split_runs(runs: tuple[int, ...], chunks: int, is_start: bool = True) -> tuple[int, ...]:
    """Deal out runs of layers, in order and whole, as evenly as they allow. The two ends get extra layers last."""
    if chunks == 1:
        return (sum(runs),)
    cuts = range(1, len(runs) - chunks + 2)
    splits = [(sum(runs[:cut]), *_split_runs(runs[cut:], chunks - 1, False)) for cut in cuts]
    return min(splits, key=lambda counts: (sum(n * n for n in counts), counts[-1] + is_start * counts[0], counts[-1]))


def split_layers(layers: int, chunks: int) -> list[int]:
    """Return the layers in each pipeline chunk. The two ends hold the vocabulary, so they get extra layers last."""
    each, leftover = divmod(layers, chunks)
    longer = [*range(1, chunks - 1), 0][:leftover]
    return [each + (chunk in longer) for chunk in range(chunks)]
