"""Nemotron-H: a dense model, and one with latent experts and a prediction layer, as Nemotron 3 Super has."""

import json
import math

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.recent import COMMON, Case

MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 6, "ssm_state_size": 10, "conv_kernel": 4, "chunk_size": 16}
EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}


def config(pattern, **options):
    sizes = COMMON | MAMBA | {"head_dim": 12, "layer_norm_epsilon": 1e-3, "rescale_prenorm_residual": False}
    return transformers.NemotronHConfig(hybrid_override_pattern=pattern, **sizes | options)


def spread_memories(model):
    """Some heads forget within a few tokens, and others remember the whole prompt."""
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            parameter.copy_(torch.linspace(-3, 0, len(parameter)))
        elif name.endswith("A_log"):
            parameter -= 2


def publish(folder):
    """The hub's configs spell the layers as a pattern, point to code of their own, and have options that none reads."""
    found = transformers.AutoConfig.from_pretrained(folder)
    options = json.loads((folder / "config.json").read_text())
    del options["layers_block_type"], options["mtp_layers_block_type"]
    options |= {
        "hybrid_override_pattern": found.hybrid_override_pattern,
        "num_hidden_layers": found.num_hidden_layers,
        "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
        "time_step_limit": [0.0, math.inf],
        "rope_theta": 10000,
        "partial_rotary_factor": 1.0,
    }
    if found.num_nextn_predict_layers:
        options["mtp_hybrid_override_pattern"] = "*E"
        tensors = load_file(folder / "model.safetensors")
        shapes = {"0.eh_proj": (32, 64), "0.mixer.q_proj": (48, 32), "1.mixer.experts.0.up_proj": (24, 16)}
        tensors |= {f"mtp.layers.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(options))


CASES = {
    # With two groups, TP 2 leaves CP only the heads of one group to divide.
    "nemotron-h": Case(lambda: config("M-M*-", n_groups=2), spread_memories, publish),
    "nemotron-3": Case(
        lambda: config("ME*EM", n_groups=4, moe_latent_size=16, num_nextn_predict_layers=1, **EXPERTS),
        spread_memories,
        publish,
        main=True,
    ),
}
