import json

import transformers
from safetensors.torch import save_file

from tests.support.recent import COMMON, Case, stored

LATENT_MOE = {
    **COMMON,
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
}


def add_prediction_layer(folder):
    """It follows the model's own layers, and is like the last of them."""
    tensors, options = stored(folder), json.loads((folder / "config.json").read_text())
    last, extra = (f"model.layers.{options['num_hidden_layers'] - back}." for back in (1, 0))
    tensors |= {name.replace(last, extra): -one for name, one in tensors.items() if name.startswith(last)}
    tensors[f"{extra}enorm.weight"] = tensors["model.norm.weight"] / 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(options | {"num_nextn_predict_layers": 1}))


def _config():
    rope = {"rope_type": "default", "rope_theta": 100.0}
    kinds = ["dense", "sparse", "dense", "sparse"]
    return transformers.Glm4MoeLiteConfig(**LATENT_MOE, rope_parameters=rope, mlp_layer_types=kinds)


CASES = {"glm4-moe-lite": Case(_config, publish=add_prediction_layer)}
