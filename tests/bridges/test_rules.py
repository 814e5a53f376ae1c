"""A family's weight rules and layer specs are what loading, export, checkpoints, LoRA and the planners obey."""

import dataclasses
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, WorkerGroup
from megatron_rl.bridges import Family, MoEFamily, WeightRule, register_family
from megatron_rl.bridges.granite_moe import GraniteMoE
from megatron_rl.bridges.llama import Llama
from megatron_rl.bridges.qwen import Qwen2
from megatron_rl.bridges.qwen_moe import Qwen3MoE
from megatron_rl.bridges.registry import FAMILIES, read_family
from megatron_rl.bridges.rule_table import RuleTable
from megatron_rl.config import ParallelConfig
from megatron_rl.losses import GRPOLoss
from megatron_rl.plan.parameters import Parameters
from tests.support import reference
from tests.support.adapters import random_adapter
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, step_gradient, train_once, weights

SAMPLES = make_samples()


@pytest.fixture(autouse=True)
def _own_registry():
    with mock.patch.dict(FAMILIES):
        yield


def phi3():
    """Its checkpoint has Q, K and V in one tensor, and gate and up in another. A local class travels to the ranks."""

    class Phi3(Family):
        model_type, architecture, bridge = "phi3", "Phi3ForCausalLM", "llama"
        weight_names = {"linear_fc1.weight": ["mlp.gate_up_proj.weight"]}  # noqa: RUF012

        def weight_rules(self):
            heads, groups = self.hf.num_attention_heads, self.hf.num_key_value_heads
            fused = {"dim": 0, "parts": (heads, groups, groups), "groups": groups, "lora": "linear"}
            return [*super().weight_rules(), WeightRule("linear_qkv.weight", ["self_attn.qkv_proj.weight"], **fused)]

    return Phi3


def test_a_new_rule_reaches_loading_export_checkpoints_lora_and_plan(tiny, tmp_path):
    family, path = register_family(phi3()), tiny("llama", model_type="phi3", pad_token_id=None)
    adapted, _ = random_adapter(path, tmp_path / "adapter", {"target_modules": "all-linear"})

    def run():
        register_family(family)
        with MegatronWorker(config(path, parallel={"tp": 2}, lora=tmp_path / "adapter")) as worker:
            logprobs = worker.compute_logps(SAMPLES)
            factors = sum(one.numel() for one in worker.model_chunks[0].parameters() if one.requires_grad)
        with MegatronWorker(config(path, parallel={"tp": 2})) as worker:
            loaded, held = weights(worker), sum(one.numel() for one in worker.model_chunks[0].parameters())
            gradient = step_gradient(worker, lambda: worker.train_step(SAMPLES, GRPOLoss()))[1]
            worker.save_checkpoint(tmp_path / "saved")
            return logprobs, loaded, gradient, weights(worker), (held, factors)

    logprobs, loaded, gradient, trained, counts = on_ranks(2, run)[0]
    reference.assert_logprobs_close(logprobs, reference.logprobs(adapted, SAMPLES))
    torch.testing.assert_close(loaded, load_file(f"{path}/model.safetensors"), rtol=0, atol=0)
    reference.assert_close(gradient, reference.gradient(path, SAMPLES)[1])
    with MegatronWorker(config(path)) as worker:
        worker.load_checkpoint(tmp_path / "saved")
        torch.testing.assert_close(weights(worker), trained, rtol=0, atol=0)
    planned, layout = Parameters(read_family(path), str(tmp_path / "adapter")), ParallelConfig(tp=2)
    assert (planned.base(layout, 0).total, planned.adapter(layout, 0).total) == counts


@pytest.mark.parametrize(
    ("change", "message"),
    [({"name": "other", "hf_names": ["other"]}, "No rule is known for .*bias"), ({"dim": 1}, "Mine.*need dim=0")],
    ids=["none", "malformed"],
)
def test_a_weight_without_a_sound_rule_is_refused(tiny, change, message):
    @register_family
    class Mine(Qwen2):
        def weight_rules(self):
            return [one._replace(**change) if "qkv.bias" in one.name else one for one in super().weight_rules()]

    with pytest.raises(InputError, match=message):
        MegatronWorker(config(tiny("qwen2")))
    with pytest.raises(InputError, match=message):
        Parameters(read_family(tiny("qwen2")))


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "moe-mixed", "qwen2-moe", "mixtral", "glm", "deepseek"])
def test_a_family_that_names_only_a_bridge_gets_that_bridges_names(tiny, name):
    import megatron_rl.model  # noqa: F401  (its import of Megatron is the quiet one)

    # isort: split
    from mbridge.core.bridge import _MODEL_REGISTRY

    family = read_family(tiny(name))
    assert not family.weight_names
    bridge, compared = _MODEL_REGISTRY[family.model_type], 0
    for keyword, names in (bridge._ATTENTION_MAPPING | bridge._MLP_MAPPING).items():
        for rule in family.weight_rules():
            if keyword in rule.name:
                assert rule.tensors(1, 2) == [one.format(layer_number=1, expert_id=2) for one in names]
                compared += 1
    assert compared >= 7


def test_weight_names_may_add_a_weight_that_no_rule_has(tiny):
    register_family(type("Mine", (Llama,), {"weight_names": {"softmax_offset": ["self_attn.sinks"]}}))
    rule = RuleTable(read_family(tiny("llama"))).of_parameter("self_attention.core_attention.softmax_offset", 2)[0]
    assert (rule.tensors(2), rule.dim) == (["model.layers.2.self_attn.sinks"], None)


class OnlyTheRequired(Family):
    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"


class DenseLayersInItsOptions(Qwen3MoE):
    sparse_layers = MoEFamily.sparse_layers

    def megatron_options(self):
        return Qwen3MoE(self.hf).megatron_options()


@pytest.mark.parametrize(("family", "name"), [(OnlyTheRequired, "moe"), (DenseLayersInItsOptions, "moe-mixed")])
def test_the_bridge_or_megatron_options_may_choose_the_layers_with_experts(tiny, family, name):
    register_family(family)
    gradient = train_once(config(tiny(name)), SAMPLES, GRPOLoss())[1]
    reference.assert_close(gradient, reference.gradient(tiny(name), SAMPLES)[1])


def test_a_key_of_weight_names_may_start_with_a_dot(tiny):
    register_family(type("Mine", (GraniteMoE,), {"weight_names": {".mlp.router.weight": ["mine.weight"]}}))
    assert RuleTable(read_family(tiny("granite"))).get("mlp.router.weight").tensors(2) == ["model.layers.2.mine.weight"]


def with_one_layer(**attention):
    class Mine(Llama):
        def layer(self, index):
            spec = super().layer(index)
            return spec._replace(attention=dataclasses.replace(spec.attention, **attention)) if index == 2 else spec

    return Mine


def test_a_layer_that_shares_no_prefix_costs_tokens_and_leaves_the_gradient_alone(tiny):
    options = config(tiny("llama"), packing={"max_tokens": 28})
    shared, _ = train_once(options, SAMPLES, GRPOLoss())
    asked, _ = train_once(
        config(tiny("llama"), packing={"max_tokens": 28, "share_prefixes": False}), SAMPLES, GRPOLoss()
    )
    register_family(with_one_layer(shares_prefixes=False))
    metrics, gradient = train_once(options, SAMPLES, GRPOLoss())
    assert metrics["tokens/computed"] == asked["tokens/computed"] > shared["tokens/computed"]
    reference.assert_close(gradient, reference.gradient(tiny("llama"), SAMPLES)[1])


@pytest.mark.parametrize("start", [MegatronWorker, WorkerGroup])
def test_a_layer_that_cannot_be_cut_refuses_cp_before_anything_starts(tiny, start):
    register_family(with_one_layer(cp_cut="nowhere"))
    with pytest.raises(InputError, match=r"parallel\.cp=2 must be 1"):
        start(config(tiny("llama"), parallel={"cp": 2}))


def test_a_layer_spec_must_agree_with_sparse_layers(tiny):
    register_family(type("Mine", (Llama,), {"layer": lambda self, at: Llama.layer(self, at)._replace(mlp="experts")}))
    with pytest.raises(InputError, match=r"Mine\.layer\(\) and sparse_layers disagree"):
        read_family(tiny("llama"))
