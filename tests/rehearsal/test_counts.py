"""What one micro-batch of 16,384 tokens costs at real sizes. The limits are counts, which no machine changes."""

import multiprocessing

import pytest

from benchmarks.counts.__main__ import report
from benchmarks.counts.step import by_kind, count_step

# Half of what each job moves without the fused kernels, and the MoE with recomputation.
ELEMENTWISE_BYTES = {"qwen3-8b": 173e9, "qwen3-30b-a3b-64gpu": 214e9}


@pytest.mark.parametrize(("job", "waits"), [("qwen3-8b", 0), ("qwen3-30b-a3b-64gpu", 48)])
def test_a_full_micro_batch_stays_within_its_counts(job, waits):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        counts = pool.apply_async(count_step, (job,)).get(400)
    assert counts.waits_in_layers == waits  # each layer's all-to-all needs its sizes on the host
    assert 5_000 < counts.operators <= 16_000
    assert 100e9 < by_kind(counts.moved)["elementwise"] <= ELEMENTWISE_BYTES[job]
    assert counts.after_offload < 0.2 * 2**30
    assert counts.planned == pytest.approx(counts.activations, rel=0.15)
    assert f"Host operators        {counts.operators:,}" in report(counts, 3)
