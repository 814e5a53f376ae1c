"""Megatron's sequential experts and its allgather dispatcher, with each activation and with latent experts."""

import pytest
import torch

from megatron_rl.bridges import read_family
from megatron_rl.bridges.specs.mlp import MLPSpec
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.workers import config, train_once

SAMPLES = recent.tree_samples()[3:9]


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(
    "moe", [{"experts": "sequential"}, {"dispatcher": "allgather"}], ids=["sequential", "allgather"]
)
@pytest.mark.parametrize("name", ["gemma4-moe", "nemotron-3"])
def test_moe_options_leave_the_gradient_alone(saved, name, moe):
    assert read_family(saved(name)).experts
    assert read_family(saved(name)).mlp_spec != MLPSpec()
    options = config(saved(name), parallel={"tp": 2, "cp": 2, "ep": 2, "etp": 2}, moe=moe)
    _, found = on_ranks(4, lambda: train_once(options, SAMPLES, GRPOLoss()))[0]
    wanted = recent.gradient(name, saved(name), SAMPLES, torch.float64)
    error, tensor = recent.worst_error(found, wanted)
    print(f"{name} {moe}: {error:.1e} in {tensor}")
    assert error <= reference.TOLERANCE
