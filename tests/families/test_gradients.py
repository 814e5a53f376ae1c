"""Whole fp32 gradients with shared prefixes, against transformers in fp64."""

import functools

import pytest
import torch

from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.workers import config, train_once

SAMPLES = recent.tree_samples()
LAYOUTS = {
    "tp2-cp2": {"tp": 2, "cp": 2},
    "pp2-ep2": {"pp": 2, "dp": 2, "ep": 2},
    "single": {},
    "tp2-pp2-vpp2-etp2": {"tp": 2, "pp": 2, "vpp": 2, "etp": 2},
}


@functools.cache
def expected(name, path):
    """Return the fp64 gradient, and the limit: 1e-5, or 1.5 times the error of transformers' own fp32."""
    wanted = recent.gradient(name, path, SAMPLES, torch.float64)
    own, tensor = recent.worst_error(recent.gradient(name, path, SAMPLES), wanted)
    assert own < 2e-5, f"the tiny model magnifies rounding in {tensor}, so it would prove little"
    return wanted, max(reference.TOLERANCE, 1.5 * own)


@pytest.mark.parametrize(
    "layout", [pytest.param(one, marks=[pytest.mark.slow, pytest.mark.large] * (one != "tp2-cp2")) for one in LAYOUTS]
)
@pytest.mark.parametrize("name", recent.cases())
def test_gradients_match_transformers(saved, name, layout):
    path = saved(name)
    parallel = recent.fitted(path, **LAYOUTS[layout])
    sections = {"parallel": parallel, "model": {"recompute": "full" if "pp" in parallel else "none"}}
    options = config(path, packing={"max_tokens": 128 // parallel.get("cp", 1)}, **sections)

    def run():
        return train_once(options, SAMPLES, GRPOLoss())

    metrics, found = on_ranks(options.parallel.world_size, run)[0] if parallel else run()
    wanted, limit = expected(name, path)
    error, tensor = recent.worst_error(found, wanted)
    print(f"{name} {layout}: {error:.1e} in {tensor}, with a limit of {limit:.1e}")
    assert error <= limit
    assert metrics["grad_norm"] == pytest.approx(reference.norm(wanted), rel=1e-5)
    assert metrics["tokens/computed"] < 0.7 * sum(len(one.prompt) + len(one.response) for one in SAMPLES)
