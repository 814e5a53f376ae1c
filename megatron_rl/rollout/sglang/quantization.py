"""Whether SGLang holds a model quantized, and so cannot take the trainer's weights.

It quantizes as the checkpoint says, whatever `dtype` it is given, and its own `quantization` flag then stays None.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.served_config import Options, in_text_config, served_options, text_options
from megatron_rl.rollout.sglang.server import Server

_LOG = logging.getLogger(__name__)
_KEYS = ("quantization_config", "compression_config")


def quantized_by_flag(flags: Mapping[str, Any]) -> str | None:
    """Return the flag that asks for it, with its value."""
    asking = (name for name in ("quantization", "modelopt_quant") if flags.get(name) not in (None, False, "unquant"))
    return next((f"{name}={flags[name]}" for name in asking), None)


def quantized_by_checkpoint(folder: Path, flags: Mapping[str, Any]) -> str | None:
    """Return the method, and where the checkpoint states it."""
    options = served_options(folder, flags)
    for part in (options, text_options(options)):
        for key in _KEYS:
            if stated := part.get(key):
                return f"{stated.get('quant_method', 'an unnamed method')}, by the {key} of {folder}"
    return f"by the hf_quant_config.json of {folder}" if (folder / "hf_quant_config.json").is_file() else None


def without_quantization(options: Options) -> Options:
    """Return the overrides under which SGLang builds the model unquantized. It cannot then read the checkpoint."""
    inner = {key: None for key in _KEYS if text_options(options).get(key)}
    # SGLang copies the text config's options to the whole model's before it applies the overrides.
    return {key: None for key in _KEYS if options.get(key)} | inner | in_text_config(options, inner)


def with_quantization(server: Server, given: Path | None = None) -> Server:
    """Return the server with a `quantization` fact that also covers its checkpoint.

    Args:
        given: Has the served model's config.json, if this machine cannot read it where the server did.
    """
    facts, path = server.facts, server.facts["model_path"]
    found = quantized_by_flag(facts)
    if found is None:
        try:
            if not (path or given):
                raise InputError("The server names no model.")
            folder = given if given and not (path and Path(path).is_dir()) else locate(path, ["config.json"])
            found = quantized_by_checkpoint(folder, facts)
        except InputError:  # its tokenizer's folder would not tell: a bf16 copy may use that of the FP8 original
            _LOG.warning(
                "Whether %s is quantized is unknown, since this machine cannot read its %s.",
                server.url,
                path or "model",
            )
    return replace(server, facts={**facts, "quantization": found})
