"""MLA's latent norms take `rms_norm_eps` everywhere. tests/sglang/test_families.py compares with a real server."""

import pytest
import torch
import transformers

from megatron_rl import MegatronWorker, Sample
from megatron_rl.rollout import EmbeddedEngine
from tests.support import reference
from tests.support.workers import config, sharded

PROMPT = [4, 9, 2, 7]


@pytest.mark.parametrize("name", ["deepseek", "deepseek-lite"])
def test_both_backends_and_the_embedded_engine_take_the_epsilon_of_the_config(tiny, name):
    path = tiny(name, rms_norm_eps=0.01)
    engine = EmbeddedEngine(path, dtype="float32", device="cpu")
    [[drawn]] = engine.generate([PROMPT], max_new_tokens=8, stop_token_ids=[])
    samples = [Sample(prompt=PROMPT, response=drawn.tokens)]
    wanted = reference.logprobs(reference.load(path), samples)
    stock = reference.logprobs(transformers.AutoModelForCausalLM.from_pretrained(path).eval(), samples)
    assert (stock[0] - wanted[0]).abs().max() > 1e-3

    reference.assert_logprobs_close([torch.tensor(drawn.logprobs)], wanted)
    for options in (config(path), sharded(path, ranks=1)):
        with MegatronWorker(options) as worker:
            reference.assert_logprobs_close(worker.compute_logps(samples), wanted)
