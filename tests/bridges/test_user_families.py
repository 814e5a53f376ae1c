"""A family from outside is compared with transformers when a worker loads it."""

from unittest import mock

import pytest
import torch

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import Family, Multipliers, register_family
from megatron_rl.bridges.registry import FAMILIES, read_family
from tests.support import recent, reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config

GRANITE = {"model_type": "granite", "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 4.0}


@pytest.fixture(autouse=True)
def _own_registry():
    with mock.patch.dict(FAMILIES):
        yield


def like_llama(model_type, architecture):
    return type("Mine", (Family,), {"model_type": model_type, "architecture": architecture, "bridge": "llama"})


class Granite(like_llama("granite", "GraniteForCausalLM")):
    @property
    def multipliers(self):
        return Multipliers(self.hf.embedding_multiplier, self.hf.residual_multiplier, 1 / self.hf.logits_scaling)


class WholeGranite(Granite):
    def megatron_options(self):
        return {"softmax_scale": self.hf.attention_multiplier}


@pytest.mark.parametrize(
    ("family", "options", "suspect"),
    [
        (Granite, GRANITE, "attention_multiplier"),
        (like_llama("mistral", "MistralForCausalLM"), {"model_type": "mistral", "sliding_window": 128}, "sliding_w"),
        (like_llama("smollm3", "SmolLM3ForCausalLM"), {"model_type": "smollm3", "pad_token_id": 0}, "no_rope_layers"),
    ],
    ids=["a factor", "a window longer than the probe", "one layer in four"],
)
def test_an_option_that_the_family_ignores_is_refused(tiny, family, options, suspect):
    register_family(family)
    with pytest.raises(InputError, match=f"does not compute what transformers does.*{suspect}"):
        MegatronWorker(config(tiny("llama", **options)))
    assert not torch.distributed.is_initialized()
    with MegatronWorker(config(tiny("llama"))) as worker, pytest.raises(InputError, match=suspect):
        worker.init_teacher_model(tiny("llama", **options))


@pytest.mark.parametrize("name", ["llama3-tied", "qwen3-yarn", "qwen2-moe", "granite", "glm", "deepseek"])
def test_a_right_family_passes_and_leaves_the_random_numbers_alone(tiny, name):
    register_family(type("Mine", (type(read_family(tiny(name))),), {}))
    state = torch.get_rng_state()
    with MegatronWorker(config(tiny(name), model={"dtype": "bfloat16"})):
        assert torch.equal(torch.get_rng_state(), state)


def test_all_ranks_refuse_a_wrong_family_and_accept_the_right_one(tiny):
    path = tiny("llama", **GRANITE)
    options = config(path, parallel={"tp": 2, "pp": 2})

    def run():
        register_family(Granite)
        with pytest.raises(InputError, match="does not compute"):
            MegatronWorker(options)
        register_family(WholeGranite)
        with MegatronWorker(options) as worker:
            return worker.compute_logps(make_samples())

    reference.assert_logprobs_close(on_ranks(4, run)[0], reference.logprobs(reference.load(path), make_samples()))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("name", recent.cases())
def test_a_family_built_on_a_recent_one_passes(tmp_path, name):
    path = recent.save_case(tmp_path, name)
    register_family(type("Mine", (type(read_family(path)),), {}))
    with MegatronWorker(config(path)) as worker:
        assert worker.weight_version == 0
