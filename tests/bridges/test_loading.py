import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl import InputError, MegatronWorker, WorkerGroup
from megatron_rl.bridges.layout import split_layers
from tests.support import reference
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"model_type": "gemma"}, "model_type='gemma'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification.*start a critic"),
        ("llama", {"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ("llama", {"transformers_weights": "../model.safetensors"}, "transformers_weights=.*inside"),
        ("llama", {"transformers_weights": "other.safetensors"}, "has no other.safetensors"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "attention_bias=True.*mlp_bias=True"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "'dynamic'"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("moe", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("mixtral", {"sliding_window": 0}, "sliding_window=0"),
        ("deepseek", {"num_experts_per_tok": 2}, "num_experts_per_tok=2"),
        ("moe", {"num_experts_per_tok": 1}, "num_experts_per_tok=1"),
        ("mixtral", {"num_experts_per_tok": 1, "norm_topk_prob": False}, "num_experts_per_tok=1"),
        ("glm", {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, "would be ignored.*layers.3"),
        ("llama", {"tensors": {"model.norm.weight": None}}, "lacks 1 tensors.*model.norm.weight"),
        ("llama", {"tensors": {"score.weight": torch.ones(2)}}, "would be ignored.*score.weight"),
        ("llama", {"tensors": {"model.norm.weight": torch.ones(1)}}, r"model.norm.weight.*\[1\].*\[32\]"),
        ("llama", {"tensors": {"lm_head.weight": None}}, "lacks 1 tensors.*set tie_word_embeddings"),
        ("llama", {"tensors": {"norm.weight": torch.ones(32)}}, "holds model.norm.weight twice"),
        ("qwen3-tied", {"tensors": {"lm_head.weight": torch.ones(36, 32)}}, r"lm_head.weight.*\[36, 32\]"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(edited, name, options, message):
    with pytest.raises(InputError, match=message):
        MegatronWorker(config(edited(name, **options)))
    assert not torch.distributed.is_initialized()


def test_missing_and_damaged_files_are_named(edited, tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        MegatronWorker(config(tmp_path / "nowhere"))
    file = edited("llama") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        MegatronWorker(config(file.parent))
    file.unlink()
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        MegatronWorker(config(file.parent))


@pytest.mark.parametrize("start", [MegatronWorker, WorkerGroup])
@pytest.mark.parametrize(
    ("name", "parallel", "message"),
    [
        ("qwen3", {"tp": 3}, "parallel.tp=3 does not divide the model's 4 attention heads. Use tp=1 or tp=2 or tp=4"),
        ("qwen3", {"tp": 3, "pp": 5}, "(?s)parallel.tp=3.*parallel.pp=5"),
        ("qwen3", {"vpp": 2}, "needs pp > 1"),
        ("qwen3", {"dp": 2, "ep": 2}, "has no experts"),
        ("moe", {"dp": 3, "ep": 3}, "parallel.ep=3 does not divide the model's 4 experts"),
        ("moe", {"ep": 2}, "does not divide tp x cp x dp = 1"),
        ("moe", {"tp": 2, "sequence_parallel": False}, "sequence_parallel=True"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_before_anything_starts(tiny, start, name, parallel, message):
    with pytest.raises(InputError, match=message):
        start(config(tiny(name), parallel=parallel))


def test_uneven_stages_spare_the_ends():
    assert (split_layers(94, 4), split_layers(5, 2), split_layers(7, 4)) == ([23, 24, 24, 23], [3, 2], [2, 2, 2, 1])


def test_a_config_from_before_transformers_5_keeps_its_rope(edited, tiny):
    rope = json.loads(open(f"{tiny('llama3-tied')}/config.json").read())["rope_parameters"]  # noqa: SIM115
    folder = edited("llama3-tied", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    with MegatronWorker(config(folder)) as worker:
        logprobs = worker.compute_logps(make_samples())
    reference.assert_logprobs_close(logprobs, reference.logprobs(reference.load(tiny("llama3-tied")), make_samples()))


def test_a_vocabulary_smaller_than_tp_leaves_a_rank_with_only_padding(tiny):
    path, samples = tiny("qwen3-tied", vocab_size=3), make_samples(vocab=3)

    def run():
        with MegatronWorker(config(path, parallel={"tp": 4})) as worker:
            return worker.compute_logps(samples), weights(worker)

    logprobs, exported = on_ranks(4, run)[0]
    reference.assert_logprobs_close(logprobs, reference.logprobs(reference.load(path), samples))
    torch.testing.assert_close(exported, load_file(f"{path}/model.safetensors"), rtol=0, atol=0)


def test_the_reference_is_never_read_from_changed_files(edited):
    folder = edited("llama")
    with MegatronWorker(config(folder)) as worker:
        save_file({"other": torch.ones(1)}, folder / "model.safetensors")
        with pytest.raises(InputError, match="have changed since"):
            worker.compute_ref_logps(make_samples())
