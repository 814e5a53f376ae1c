"""Each option of grouped-query attention, on more TP ranks than there are key-value heads."""

import pytest
import torch

from megatron_rl.bridges import read_family
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.workers import config, train_once

SAMPLES = recent.tree_samples()


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt-oss", "gemma3-text", "gemma4-moe", "nemotron-3", "minimax-m2"])
def test_gradients_match_transformers_where_ranks_share_a_head(tmp_path, name):
    """A dense model runs without sequence parallelism, where a copied weight's gradient is added up otherwise."""
    path = recent.save_case(tmp_path, name)
    family = read_family(path)
    kinds = [spec.attention for spec in family.layer_specs if isinstance(spec.attention, GroupedQuerySpec)]
    assert any(kind.shape(family.hf)[1] < 4 for kind in kinds)
    options = config(path, parallel={"tp": 4, "sequence_parallel": bool(family.experts)}, packing={"max_tokens": 128})
    found = on_ranks(4, lambda: train_once(options, SAMPLES, GRPOLoss()))[0][1]
    wanted = recent.gradient(name, path, SAMPLES, torch.float64)
    own = recent.worst_error(recent.gradient(name, path, SAMPLES), wanted)[0]
    error, tensor = recent.worst_error(found, wanted)
    print(f"{name}: {error:.1e} in {tensor}, and {own:.1e} in transformers")
    assert error <= max(reference.TOLERANCE, 1.5 * own)
