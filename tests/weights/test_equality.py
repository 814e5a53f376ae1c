"""A weight update in True On-Policy mode needs the mode and one dtype on both sides, and proves the first time."""

import pytest
import torch

from megatron_rl import InputError, MegatronWorker, RolloutError
from megatron_rl.rollout import EmbeddedEngine
from tests.support.on_policy import exact_config


@pytest.fixture(scope="module")
def worker(tiny):
    with MegatronWorker(exact_config(tiny("llama"))) as worker:
        yield worker


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "worker has true_on_policy=True and the EmbeddedEngine has true_on_policy=False"),
        ({"true_on_policy": True, "dtype": "float32"}, "the worker has bfloat16 and the EmbeddedEngine has float32"),
    ],
)
def test_an_engine_without_the_mode_or_in_another_dtype_is_refused(tiny, worker, options, message):
    with pytest.raises(InputError, match=message):
        worker.update_weights(EmbeddedEngine(tiny("llama"), **options))


def test_an_engine_that_differs_by_rounding_is_refused_at_every_try(tiny, worker):
    engine = EmbeddedEngine(tiny("llama", rms_norm_eps=1e-4), true_on_policy=True)
    for _ in range(2):
        with pytest.raises(RolloutError, match=r"\d+ of 12 log-probs differ"):
            worker.update_weights(engine)


def test_the_proof_needs_only_the_weights_draws_once_and_leaves_the_engines_draws_alone(tiny, worker, monkeypatch):
    engine = EmbeddedEngine(tiny("llama", seed=1), true_on_policy=True)
    state, generate, calls = engine.generator.get_state(), engine.generate, []
    monkeypatch.setattr(engine, "generate", lambda *call, **options: calls.append(call) or generate(*call, **options))
    worker.offload_to_cpu(keep_weights=True)
    worker.update_weights(engine)
    worker.reload_to_gpu()
    worker.update_weights(engine)
    assert len(calls) == 1
    assert torch.equal(engine.generator.get_state(), state)
