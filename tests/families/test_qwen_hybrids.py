"""What only Qwen3-Next and Qwen3.5 have: their ways to divide the heads, their published dtypes and their limits."""

import json
import shutil

import pytest
import torch

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import read_family
from megatron_rl.bridges.layout import check_layout
from megatron_rl.bridges.stacking import stack_experts
from megatron_rl.config import ParallelConfig
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.recent.qwen_hybrids import as_bf16_release
from tests.support.workers import config, train_once, weights

SAMPLES = recent.tree_samples()[5:]
LAYOUTS = {
    "tp4": ({"tp": 4}, SAMPLES, True),
    "tp2-without-sp": ({"tp": 2, "sequence_parallel": False}, SAMPLES, True),
    "cp3-on-four-heads": ({"cp": 3}, SAMPLES, True),
    "cp2-unshared": ({"cp": 2}, SAMPLES, False),
    "a-filler-rank": ({"dp": 2}, SAMPLES[2:3], True),
}


def assert_exact_gradient(path, parallel, samples, share=True):
    options = config(path, parallel=parallel, packing={"share_prefixes": share})
    found = on_ranks(options.parallel.world_size, lambda: train_once(options, samples, GRPOLoss()))[0][1]
    wanted = recent.gradient("qwen3_5", path, samples, torch.float64)
    own = recent.worst_error(recent.gradient("qwen3_5", path, samples), wanted)[0]
    error, tensor = recent.worst_error(found, wanted)
    print(f"{parallel}: {error:.1e} in {tensor}, and {own:.1e} in transformers")
    assert error <= max(reference.TOLERANCE, 1.5 * own)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_match_transformers(saved, layout):
    assert_exact_gradient(saved("qwen3_5"), *LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.large
def test_two_cp_ranks_may_share_each_key_head(tmp_path):
    assert_exact_gradient(recent.save_case(tmp_path, "qwen3_5", linear_num_key_heads=2), {"cp": 4}, SAMPLES)


def test_a_release_with_stacked_experts_and_some_fp32_comes_back_and_trains(saved, tmp_path):
    release, parallel = shutil.copytree(saved("qwen3_5_moe"), tmp_path / "release"), {"dp": 2, "ep": 2}
    as_bf16_release(release)
    tensors = recent.stored(release)

    def run():
        options = config(release, model={"dtype": "bfloat16"}, optimizer={"lr": 0.02}, parallel=parallel)
        with MegatronWorker(options) as worker:
            worker.save_hf(tmp_path / "again")
            before = weights(worker)
            worker.train_step(SAMPLES, GRPOLoss())
            return [name for name, after in weights(worker).items() if torch.equal(after, before[name])], list(before)

    unchanged, exported = on_ranks(2, run)[0]
    torch.testing.assert_close(recent.stored(tmp_path / "again"), tensors, rtol=0, atol=0)
    assert unchanged == []
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    assert not any(name.endswith("experts.gate_up_proj") for name in exported)  # a bucket would hold a whole layer
    with MegatronWorker(config(release)) as worker:
        found = worker.compute_logps(SAMPLES[:2])
    reference.assert_logprobs_close(found, reference.logprobs(recent.load("qwen3_5_moe", release), SAMPLES[:2]))


def test_a_stack_is_passed_on_as_soon_as_it_is_full():
    names = [f"layers.{layer}.mlp.experts.{expert}.down_proj.weight" for layer in (0, 1) for expert in (1, 0)]
    buckets = stack_experts(({name: torch.full((1, 1), at)} for at, name in enumerate(names)), experts=2)
    assert [{name: one.flatten().tolist() for name, one in bucket.items()} for bucket in buckets] == [
        {},
        {"layers.0.mlp.experts.down_proj": [1, 0]},
        {},
        {"layers.1.mlp.experts.down_proj": [3, 2]},
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"norm_topk_prob": False},
        {"mlp_only_layers": [1]},
        {"linear_num_value_heads": 5},
        {"layer_types": ["linear_attention", "sliding_attention"] * 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, change):
    options = recent.cases()["qwen3_5_moe"].config().to_dict()
    options["text_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(options))
    with pytest.raises(InputError, match=f"{next(iter(change))}=.* is not supported"):
        read_family(str(tmp_path))


def test_tp_must_divide_the_key_heads_of_linear_attention(tmp_path):
    options = recent.cases()["qwen3_next"].config()
    options.update({"linear_num_key_heads": 2})
    options.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="2 key heads of linear attention"):
        check_layout(ParallelConfig(tp=4), read_family(str(tmp_path)))
