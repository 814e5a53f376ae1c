"""Format 1, as docs/checkpoints.md specifies it. Saved runs depend on every name and number here."""

import json
import pickle
import zlib

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support.models import make_samples
from tests.support.workers import config

LAYER = {
    "input_layernorm.weight": ((32,), "input_layernorm"),
    "self_attention.linear_qkv.weight": ((64, 32), "q_proj", "k_proj", "v_proj"),
    "self_attention.linear_proj.weight": ((32, 32), "o_proj"),
    "pre_mlp_layernorm.weight": ((32,), "post_attention_layernorm"),
    "mlp.linear_fc1.weight": ((96, 32), "gate_proj", "up_proj"),
    "mlp.linear_fc2.weight": ((32, 48), "down_proj"),
}
TENSORS = {  # the shape, and the modules that hold the same values in transformers
    "embedding.word_embeddings.weight": ((37, 32), "embed_tokens"),
    **{f"decoder.layers.0.{name}": value for name, value in LAYER.items()},
    "decoder.final_layernorm.weight": ((32,), "norm"),
    "output_layer.weight": ((37, 32), "lm_head"),
}


def test_the_files_names_and_fingerprint_are_those_of_format_1(tiny, tmp_path):
    path = tiny("llama", num_hidden_layers=1)
    with MegatronWorker(config(path, model={"dtype": "bfloat16"}, optimizer={"lr": 0.01})) as worker:
        for _ in range(2):
            worker.reset_optimizer()
            worker.forward_backward(make_samples()[:2], GRPOLoss())
            worker.train_step(make_samples()[:2], GRPOLoss())
        worker.reset_reference()
        worker.save_checkpoint(tmp_path)

    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["format"] == 1
    assert manifest["files"].keys() == {"__0_0.distcp", ".metadata", "metadata.json", "common.pt", "worker.json"}
    described = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert {key: (one.size, one.properties.dtype) for key, one in described.items()} == {
        f"{kind}/{name}": (shape, torch.bfloat16 if kind in ("weights", "reference") else torch.float32)
        for kind in ("weights", "reference", "master", "exp_avg", "exp_avg_sq")
        for name, (shape, *_) in TENSORS.items()
    }
    start = load_file(f"{path}/model.safetensors")
    sums = {name.split(".")[-2]: int(tensor.bfloat16().view(torch.int16).sum()) for name, tensor in start.items()}
    lines = "".join(f"{name} {sum(map(sums.get, parts))}\n" for name, (_, *parts) in sorted(TENSORS.items()))
    assert json.loads((tmp_path / "worker.json").read_text()) == {
        "weight_version": 2,
        "loss_calls": 4,
        "optimizer_steps": 1,
        "has_reference": True,
        "identity": {
            "model_type": "llama",
            "model.head": "lm",
            "model.dtype": "bfloat16",
            "starting_weights": f"{zlib.crc32(lines.encode()):08x}",
            "optimizer.name": "adamw",
            "optimizer.moments": ["exp_avg", "exp_avg_sq"],
            "lora": False,
        },
        "settings": {
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 1},
            "head_dim": 8,
            "rms_norm_eps": 1e-6,
            "hidden_act": "silu",
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "tie_word_embeddings": False,
            **{f"family.{name}": 1 for name in ("embedding", "residual", "logits")},
        },
    }


def test_the_metadata_has_only_the_tensor_properties_that_every_supported_torch_reads(tiny, tmp_path):
    states = []

    class Properties:
        def __setstate__(self, state):
            states.append(state)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Properties if name == "TensorProperties" else super().find_class(module, name)

    with MegatronWorker(config(tiny("llama", num_hidden_layers=1))) as worker:
        worker.save_checkpoint(tmp_path)
    with (tmp_path / ".metadata").open("rb") as file:
        Unpickler(file).load()
    assert {len(state) for state in states} == {5}
