"""A worker runs the kernels of the set that it chose, and no others."""

from collections import Counter

import pytest

from megatron_rl.kernels.sets import CPU_KERNELS
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.models import make_samples
from tests.support.workers import config, train_once


@pytest.fixture
def train_with(monkeypatch):
    def train(kernels, path, **sections):
        monkeypatch.setattr("megatron_rl.step.models.choose_kernels", lambda place, true_on_policy: kernels)
        return train_once(config(path, **sections), make_samples(), GRPOLoss())

    return train


def counted(kernels, calls):
    def wrap(name, member):
        if isinstance(member, tuple):
            return counted(member, calls)
        if not callable(member):
            return member
        calls[name] = 0
        return lambda *args, **options: (calls.update([name]), member(*args, **options))[1]

    return type(kernels)(*map(wrap, kernels._fields, kernels))


def test_the_families_call_every_kernel_of_their_set(tiny, train_with, tmp_path):
    calls = Counter()
    kernels = counted(CPU_KERNELS, calls)
    _, gradient = train_with(kernels, tiny("moe"))
    for name in ("qwen3_5_text", "nemotron-h", "deepseek-v32"):
        train_with(kernels, recent.save_case(tmp_path / name, name))
    assert {name for name, count in calls.items() if not count} == {"divergence_sums", "divergence_gradient"}
    reference.assert_close(gradient, reference.gradient(tiny("moe"), make_samples())[1])


def test_a_set_that_cannot_share_prefixes_gets_none_and_stays_within_the_budget(tiny, train_with):
    def attention(query, key, value, spans, scale, **options):
        assert not any(span.prefixes for span in spans)
        assert len(query) <= 24
        return CPU_KERNELS.attention(query, key, value, spans, scale, **options)

    kernels = CPU_KERNELS._replace(attention=attention, shares_prefixes=False)
    _, gradient = train_with(kernels, tiny("qwen3"), packing={"max_tokens": 24})
    reference.assert_close(gradient, reference.gradient(tiny("qwen3"), make_samples())[1])
