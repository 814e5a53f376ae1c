"""Where SGLang 1.0.1 reads a config.json otherwise than transformers does.

It has config classes of its own, which know the options as the model's makers published them. Given the same model as
transformers saves it, SGLang may fail to start, or silently take a default.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.errors import InputError

Options = dict[str, Any]
OVERRIDES = "json_model_override_args"
AS_DEEPSEEK = ("deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25", "glm_moe_dsa")
_GLM = ("glm4_moe_lite", "glm_moe_dsa")
_QWEN_HYBRIDS = ("qwen3_5", "qwen3_next")  # the starts of their types
_WITHOUT_WINDOWS = ("mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> Options:
    """Apply overrides as SGLang does: those of the text config are added to it."""
    both = {**base, **top}
    if isinstance(base.get("text_config"), Mapping) and isinstance(top.get("text_config"), Mapping):
        both["text_config"] = {**base["text_config"], **top["text_config"]}
    return both


def overrides_of(flags: Mapping[str, Any]) -> Options:
    given = flags.get(OVERRIDES) or {}
    try:
        return dict(json.loads(given) if isinstance(given, str) else given)
    except (TypeError, ValueError) as error:
        raise InputError(f"SGLang's flag {OVERRIDES}={given!r} is not a JSON object.") from error


def served_options(folder: Path, flags: Mapping[str, Any]) -> Options:
    """Return the config.json that a server with these flags sees."""
    return merged(read_json(folder / "config.json"), overrides_of(flags))


def text_options(options: Options) -> Options:
    return options.get("text_config") or options


def in_text_config(options: Options, changes: Options) -> Options:
    return {"text_config": changes} if changes and options.get("text_config") else changes


def missing_options(options: Options) -> Options:
    """Return the overrides without which SGLang would not compute the model that transformers does."""
    kind, text, wanted = options.get("model_type", ""), text_options(options), {}
    if kind in AS_DEEPSEEK:  # transformers has no other routing
        wanted = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if kind == "kimi_k25":
        wanted["architectures"] = ["DeepseekV3ForCausalLM"]
    if kind.startswith(_QWEN_HYBRIDS) and "full_attention" in (text.get("layer_types") or ()):
        wanted = {"full_attention_interval": text["layer_types"].index("full_attention") + 1}
    rope = text.get("rope_parameters") or {}
    if kind.startswith(_QWEN_HYBRIDS) and rope.get("partial_rotary_factor", 0.25) != 0.25:
        wanted["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if kind == "qwen3_next" and rope.get("rope_theta", 1e4) != 1e4:
        wanted["rope_theta"] = rope["rope_theta"]
    if kind in _GLM and "sparse" in (text.get("mlp_layer_types") or ()):
        wanted["first_k_dense_replace"] = text["mlp_layer_types"].index("sparse")
    if kind == "nemotron_h" and text.get("n_groups", 8) != 8:
        wanted = {"mamba_n_groups": text["n_groups"]}
    if kind == "gpt_oss" and text.get("swiglu_alpha", 1.702) != 1.702:
        wanted = {"hidden_act_alpha": text["swiglu_alpha"]}
    return in_text_config(options, {name: value for name, value in wanted.items() if text.get(name) is None})


def check_divides_experts(model_type: str | None, flags: Mapping[str, Any], who: str) -> None:
    """Started without weights, such a server would run until its first update."""
    if model_type == "gpt_oss" and (flags.get("ep_size") or 1) > 1:
        raise InputError(
            f"{who} cannot load gpt-oss's unquantized experts with expert parallelism, and so takes no weights. "
            "Serve it with ep=1."
        )


def check_servable(options: Options, context_tokens: int | None, who: str) -> None:
    """Refuse a model that SGLang would serve as another.

    Args:
        context_tokens: The longest sequence that the server takes. None is the model's own limit.
    """
    kind, text = options.get("model_type", ""), text_options(options)
    if missing := missing_options(options):
        raise InputError(f"{who} misreads this config.json. Start it with {OVERRIDES}={json.dumps(missing)}.")
    window = _window(kind, text) if kind in _WITHOUT_WINDOWS else None
    if window and window < (context_tokens or text.get("max_position_embeddings", window + 1)):
        raise InputError(
            f"{who} ignores the sliding_window of a {kind}, and so computes another model past {window} tokens. "
            f"Set its flag context_length to at most {window}, or use the embedded engine."
        )
    if fault := _irregular_layers(kind, text):
        raise InputError(f"{who} cannot serve a {kind} with {fault}. Use the embedded engine.")


def _irregular_layers(kind: str, text: Options) -> str | None:
    """SGLang works out each layer's kind from a number, and ignores the lists."""
    if kind.startswith(_QWEN_HYBRIDS):
        full = [one == "full_attention" for one in text.get("layer_types") or ()]
        if full != [(at + 1) % text.get("full_attention_interval", 4) == 0 for at in range(len(full))]:
            return "layer_types whose full attention comes at no fixed interval"
    if kind == "qwen3_next" and (text.get("mlp_only_layers") or text.get("decoder_sparse_step", 1) != 1):
        return "mlp_only_layers or a decoder_sparse_step"
    if kind in _GLM:
        dense = [one == "dense" for one in text.get("mlp_layer_types") or ()]
        if dense != [at < text.get("first_k_dense_replace", len(dense)) for at in range(len(dense))]:
            return "mlp_layer_types other than first_k_dense_replace dense layers and then sparse ones"
    return None


def _window(kind: str, text: Options) -> int | None:
    if kind in ("mistral", "mixtral"):
        return text.get("sliding_window", 4096 if kind == "mistral" else None)
    is_used = "sliding_attention" in (text.get("layer_types") or ["sliding_attention"])
    return text.get("sliding_window", 4096) if text.get("use_sliding_window") and is_used else None
