"""The timed systems make the same update, and the benchmarks' own arithmetic is right."""

import math
from contextlib import closing

import pytest
import torch

from benchmarks.agreement import largest_error
from benchmarks.floor import necessary_flops
from benchmarks.systems import load_system
from benchmarks.systems.base import Setup
from benchmarks.workloads import make_workload, shortened
from megatron_rl import Sample
from tests.support import reference
from tests.support.models import VOCAB


@pytest.mark.parametrize("name", ["ours", "megatron", "transformers"])
def test_each_system_reports_the_gradient_of_transformers(tiny, name):
    path, rows = tiny("qwen3"), shortened(make_workload("cpu-grouped", VOCAB), 64)
    _, wanted = reference.gradient(path, [Sample(**row) for row in rows])
    assert reference.norm(wanted) > 1  # so the update is clipped
    with closing(load_system(name, Setup(path, max_tokens=40))) as system:
        system.update(rows[:3])
        reference.assert_close(system.gradient(system.update(rows)), wanted)


def test_a_wrong_small_tensor_a_missing_one_and_a_nan_all_show():
    wanted = {"large": torch.full((4,), 100.0), "small": torch.ones(4)}
    assert largest_error(wanted | {"small": torch.full((4,), 2.0)}, wanted) == (1, "small")
    assert largest_error({"large": wanted["large"]}, wanted) == (math.inf, "small")
    assert largest_error(wanted | {"large": torch.full((4,), math.nan)}, wanted) == (math.inf, "large")


def test_the_floor_counts_a_shared_prompt_once(tiny):
    samples = [{"prompt": [1, 2, 3], "response": response} for response in ([4, 5, 6], [7])]
    layer = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48
    tokens, pairs, trained = 3 + 2, 1 + 2 + 3 + 4 + 5, 4
    assert necessary_flops(tiny("llama"), samples) == 6 * (4 * (layer * tokens + 2 * 32 * pairs) + 32 * VOCAB * trained)
