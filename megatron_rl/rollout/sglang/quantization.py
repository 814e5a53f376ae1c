"""Whether SGLang holds a model quantized, and whether it can then take the trainer's weights: only in block FP8.

It quantizes as the checkpoint says, whatever `dtype` it is given, and its own `quantization` flag then stays None.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.fp8 import block_fp8
from megatron_rl.rollout.sglang.served_config import Options, in_text_config, overrides_of, served_options, text_options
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


def launch_quantization(folder: Path, flags: Mapping[str, Any], asked: str | None) -> str | None:
    """Return `fp8` if it is asked for, or if the checkpoint is in block FP8 and would be served as it is.

    `flags` are the user's alone: their `load_format=dummy` asks for an unquantized server, and a launcher's does not.
    """
    if flag := quantized_by_flag(flags):
        if asked:
            raise InputError(f"quantization=fp8 does not go with SGLang's own flag {flag}. Remove that flag.")
        return None
    options = overrides_of(flags) if flags.get("load_format") == "dummy" else served_options(folder, flags)
    return "fp8" if asked or block_fp8(options) else None


def with_quantization(server: Server, given: Path | None = None) -> Server:
    """Return the server with two facts that also cover its checkpoint.

    `fp8` is its `quantization_config` if that is block FP8, and `quantization` describes any other kind.

    Args:
        given: Has the served model's config.json, if this machine cannot read it where the server did.
    """
    facts, path = server.facts, server.facts["model_path"]
    found, fp8 = quantized_by_flag(facts), None
    if found in (None, "quantization=fp8"):  # on Blackwell, SGLang copies the checkpoint's method into its flag
        try:
            if not (path or given):
                raise InputError("The server names no model.")
            folder = given if given and not (path and Path(path).is_dir()) else locate(path, ["config.json"])
            fp8 = block_fp8(served_options(folder, facts))
            found = None if fp8 else found or quantized_by_checkpoint(folder, facts)
        except InputError:  # its tokenizer's folder would not tell: a bf16 copy may use that of the FP8 original
            _LOG.warning(
                "Whether %s is quantized is unknown, since this machine cannot read its %s.",
                server.url,
                path or "model",
            )
    return replace(server, facts={**facts, "quantization": found, "fp8": fp8})
