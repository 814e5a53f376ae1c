"""Nemotron's configs as the hub spells them, and the options that are refused."""

import json
import math

import pytest

from megatron_rl import InputError
from megatron_rl.bridges import read_family
from megatron_rl.bridges.layout import check_layout
from megatron_rl.config import ParallelConfig
from megatron_rl.plan.parameters import Parameters

NANO_3 = {
    "architectures": ["NemotronHForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52,
    "hidden_size": 2688,
    "mamba_num_heads": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10000,
    "time_step_limit": [0.0, math.inf],
}


def read(folder, **changes):
    (folder / "config.json").write_text(json.dumps(NANO_3 | changes))
    return read_family(str(folder))


def test_nemotron_3_nano_has_as_many_numbers_as_its_published_files(tmp_path):
    family = read(tmp_path)
    router_biases = sum(family.sparse_layers) * family.experts
    assert Parameters(family).total + router_biases == 31_577_940_288


def test_a_list_of_layers_under_their_older_names_means_what_the_pattern_does(tmp_path):
    listed = read(tmp_path, layers_block_type=["mamba", "moe", "attention", "mlp"], num_hidden_layers=4)
    assert listed.layer_specs == read(tmp_path, hybrid_override_pattern="ME*-", num_hidden_layers=4).layer_specs


def test_a_dense_model_has_no_experts_whatever_its_config_says_of_them(tmp_path):
    family = read(tmp_path, hybrid_override_pattern="M-*-" * 13, norm_topk_prob=False)
    with pytest.raises(InputError, match="the model has no experts"):
        check_layout(ParallelConfig(dp=2, ep=2), family)


def test_tp_must_divide_the_groups(tmp_path):
    with pytest.raises(InputError, match="tp=16 does not divide the model's 8 groups of Mamba heads"):
        check_layout(ParallelConfig(tp=16), read(tmp_path))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("time_step_limit", [0.001, 0.1]),
        ("mlp_hidden_act", "silu"),
        ("mamba_hidden_act", "gelu"),
        ("use_bias", True),
        ("mamba_proj_bias", True),
        ("mlp_bias", True),
        ("attention_bias", True),
        ("sliding_window", 4096),
        ("residual_in_fp32", True),
        ("tie_word_embeddings", True),
        ("n_shared_experts", 2),
        ("norm_topk_prob", False),
        ("block_configs", [{"block_type": "mamba"}]),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, option, value):
    with pytest.raises(InputError, match=f"{option}=.* is not supported"):
        read(tmp_path, **{option: value})
