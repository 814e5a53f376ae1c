"""A small random model with all the options of a large one, and what transformers computes with it."""

import contextlib
import copy
import io
import math
import re
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.config import ParallelConfig

VOCAB_SIZE, _HEAD_DIM, _TOKENS = 64, 16, 32
_WINDOW = re.compile(r"(window|window_size|chunk_size)$")
_BOUND = re.compile(r"softcap|soft_cap|clip|_limit$")


def shrink(family: Family, parallel: ParallelConfig) -> Family:
    """Narrow the model, so far as `parallel` still divides it. All the layers and experts stay, as they may differ.

    Windows and bounds are narrowed too, or a few tokens and small weights would never reach them.
    """
    hf, options, limited = copy.deepcopy(family.hf), family.options, family.supported()
    groups = math.gcd(hf.num_key_value_heads, parallel.tp)
    per_group = hf.num_attention_heads // hf.num_key_value_heads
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
    if trained := hf.rope_parameters.get("original_max_position_embeddings"):
        hf.rope_parameters["original_max_position_embeddings"] = 8
        changes["max_position_embeddings"] = max(8, 8 * hf.max_position_embeddings // trained)
    hf.update(changes)
    vars(hf).pop("quantization_config", None)
    return type(family)(hf)


@torch.no_grad()
def save_and_score(family: Family, folder: Path) -> tuple[Tensor, Tensor]:
    """Save a random model. Return rows of tokens, and transformers' log-probs of all but the first in each row."""
    from transformers import AutoModelForCausalLM

    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        model = AutoModelForCausalLM.from_config(copy.deepcopy(family.hf), **options).eval()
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
