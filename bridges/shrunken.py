"""A small random model with all the options of a large one, and what transformers computes with it."""

import contextlib
import copy
import io
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.latent_norms import set_latent_epsilon
from megatron_rl.bridges.rope import rope_parameters
from megatron_rl.config import ParallelConfig

VOCAB_SIZE, _HEAD_DIM, _TOKENS = 64, 16, 32
_WINDOW = re.compile(r"(window|window_size|chunk_size|index_topk)$")
_BOUND = re.compile(r"softcap|soft_cap|clip|_limit$")


def shrink(family: Family, parallel: ParallelConfig) -> Family:
    """Narrow the model, so far as `parallel` still divides it. All the layers and experts stay, as they may differ.

    Windows and bounds are narrowed too, or a few tokens and small weights would never reach them.
    """
    whole, options, limited = copy.deepcopy(family.whole_config), family.options, family.supported()
    hf = _of_text(whole)
    groups = math.gcd(family.hf.num_key_value_heads, parallel.tp)
    per_group = family.hf.num_attention_heads // family.hf.num_key_value_heads
    heads = groups * (min(per_group, 2) if groups == parallel.tp else per_group)
    changes = {"vocab_size": VOCAB_SIZE, "num_attention_heads": heads, "num_key_value_heads": groups}
    changes["hidden_size"] = math.lcm(heads, 32) if options.get("head_dim") else heads * _HEAD_DIM
    if "kv_lora_rank" in options:
        changes |= {name: 16 for name in ("kv_lora_rank", "q_lora_rank") if options.get(name)}
    elif options.get("head_dim"):
        changes["head_dim"] = _HEAD_DIM
    for name, value in options.items():
        if name.endswith("_token_id"):
            setattr(hf, name, None)
        elif type(value) not in (int, float) or value <= 0 or name in limited:
            continue
        elif name.endswith("intermediate_size"):
            changes[name] = 8 * math.lcm(parallel.tp, parallel.etp)
        elif _WINDOW.search(name) and value < hf.max_position_embeddings:
            changes[name] = 4
        elif _BOUND.search(name):
            changes[name] = type(value)(1)
    for key, rope in rope_parameters(family).items():
        if trained := rope.get("original_max_position_embeddings"):
            (hf.rope_parameters if key is None else hf.rope_parameters[key])["original_max_position_embeddings"] = 8
            changes["max_position_embeddings"] = max(8, 8 * hf.max_position_embeddings // trained)
    hf.update(changes)
    if per_layer := options.get("per_layer_config"):
        hf.per_layer_config = {int(index): _narrowed(own, parallel.tp) for index, own in per_layer.items()}
    for config in (whole, hf):
        vars(config).pop("quantization_config", None)
    return type(family)(whole)


def _of_text(config: Any) -> Any:
    return config.text_config if "text_config" in config.sub_configs else config


def _narrowed(layer: dict[str, Any], tp: int) -> dict[str, Any]:
    """Take the options in which one layer differs from the others."""
    narrow = {"head_dim": 2 * _HEAD_DIM, "num_key_value_heads": math.gcd(layer.get("num_key_value_heads", 1), tp)}
    return {name: narrow.get(name, value) for name, value in layer.items()}


@torch.no_grad()
def save_and_score(family: Family, folder: Path) -> tuple[Tensor, Tensor]:
    """Save a random model. Return rows of tokens, and transformers' log-probs of all but the first in each row.

    It has no towers, which text never reaches.
    """
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(_of_text(family.whole_config))
    config.tie_word_embeddings = family.hf.tie_word_embeddings
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        model = AutoModelForCausalLM.from_config(config, **options).eval()
        set_latent_epsilon(model)
        for parameter in model.parameters():  # large enough that every part of a layer shows in the result
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        tokens = torch.randint(VOCAB_SIZE, (4, _TOKENS))
        logprobs = model(tokens, use_cache=False).logits[:, :-1].log_softmax(-1)
    with contextlib.redirect_stderr(io.StringIO()):  # transformers' progress bar
        model.save_pretrained(folder)
    return tokens, logprobs.gather(2, tokens[:, 1:, None]).squeeze(2)
