"""What only gpt-oss has: MXFP4 experts, and biases that the experts' ranks divide."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import read_family
from megatron_rl.bridges.layout import check_layout
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.adapters import factors, peft_gradient
from tests.support.ranks import on_ranks
from tests.support.recent import gpt_oss
from tests.support.workers import PROBE_LR, config, train_once, weights

SAMPLES = recent.tree_samples()[3:9]
slow = [pytest.mark.slow, pytest.mark.large]


def save_in_mxfp4(folder):
    """Each matrix has its inputs in blocks of 32, two to a byte, with a power of two for each block."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(gpt_oss.config(num_hidden_layers=2, hidden_size=64, intermediate_size=96))
    model.bfloat16().save_pretrained(folder)
    tensors = recent.stored(folder)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})


def edit_config(folder, **options):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def test_mxfp4_loads_to_what_transformers_gives_and_is_saved_in_bf16(tmp_path):
    """Expert TP cuts the down projection's 96 inputs in the middle of a block."""
    save_in_mxfp4(folder := tmp_path / "published")
    options = config(folder, model={"dtype": "bfloat16"}, parallel={"tp": 2, "etp": 2})

    def run():
        with MegatronWorker(options) as worker:
            worker.save_hf(tmp_path / "saved")
            return weights(worker)

    found = on_ranks(2, run)[0]
    wanted = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True)).state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict()
    torch.testing.assert_close(again, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sections", "count"),
    [
        pytest.param({"parallel": {"tp": 2, "cp": 2, "ep": 2, "etp": 2}, "moe": {"dispatcher": "allgather"}}, 6),
        pytest.param({"parallel": {"tp": 4, "etp": 4}}, 6, marks=slow),
        pytest.param({"parallel": {"dp": 4, "ep": 4}, "optimizer": {"overlap": True}}, 1, marks=slow),
    ],
    ids=["allgather", "tp4-etp4", "filler-ranks"],
)
def test_each_bias_counts_once(saved, sections, count):
    optimizer = {"name": "sgd", "lr": PROBE_LR, "clip_grad": 0} | sections.get("optimizer", {})
    options, samples = config(saved("gpt-oss"), **sections | {"optimizer": optimizer}), SAMPLES[-count:]
    metrics, found = on_ranks(4, lambda: train_once(options, samples, GRPOLoss()))[0]
    wanted = recent.gradient("gpt-oss", saved("gpt-oss"), samples, torch.float64)
    assert recent.worst_error(found, wanted)[0] <= reference.TOLERANCE
    assert metrics["grad_norm"] == pytest.approx(reference.norm(wanted), rel=1e-5)


def test_attention_may_have_no_biases(tmp_path):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(gpt_oss.config(attention_bias=False)).save_pretrained(tmp_path)
    _, found = train_once(config(tmp_path), SAMPLES, GRPOLoss())
    wanted = recent.gradient("gpt-oss", tmp_path, SAMPLES, torch.float64)
    assert recent.worst_error(found, wanted)[0] <= reference.TOLERANCE


def test_an_adapter_of_the_router_and_the_experts_loads_with_pefts_gradient(saved, tmp_path):
    names = ["router.weight", "experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=3, target_modules=["o_proj"], target_parameters=names, init_lora_weights=False)
    torch.manual_seed(0)
    get_peft_model(recent.load("gpt-oss", saved("gpt-oss")), lora).save_pretrained(tmp_path)
    with MegatronWorker(config(saved("gpt-oss"), lora=str(tmp_path))) as worker:
        before = factors(worker)
        worker.train_step(SAMPLES, GRPOLoss())
        found = {key: (before[key] - after) / PROBE_LR for key, after in factors(worker).items()}
    adapted = PeftModel.from_pretrained(recent.load("gpt-oss", saved("gpt-oss")), tmp_path, is_trainable=True).eval()
    assert recent.worst_error(found, peft_gradient(adapted, SAMPLES))[0] <= reference.TOLERANCE


def test_sequential_experts_are_refused(saved):
    with pytest.raises(InputError, match=r"moe\.experts='sequential'"):
        MegatronWorker(config(saved("gpt-oss"), moe={"experts": "sequential"}))


def test_expert_tp_must_divide_the_output_bias(saved):
    with pytest.raises(InputError, match=r"parallel\.etp=3 does not divide the model's 32 "):
        check_layout(config(saved("gpt-oss"), parallel={"dp": 3, "etp": 3}).parallel, read_family(saved("gpt-oss")))


def test_an_unknown_type_of_layer_is_refused(saved, tmp_path):
    shutil.copy(f"{saved('gpt-oss')}/config.json", tmp_path)
    edit_config(tmp_path, layer_types=["chunked_attention"] * 4)
    with pytest.raises(InputError, match="layer_types"):
        read_family(str(tmp_path))
