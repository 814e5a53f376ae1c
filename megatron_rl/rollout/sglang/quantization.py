"""Whether SGLang holds a model quantized, and so cannot take the trainer's weights.

It quantizes as the checkpoint says, whatever `dtype` it is given, and its own `quantization` flag then stays None.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import locate
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.server import Server

_LOG = logging.getLogger(__name__)


def quantized_by_flag(flags: Mapping[str, Any]) -> str | None:
    """Return the flag that asks for it, with its value."""
    asking = (name for name in ("quantization", "modelopt_quant") if flags.get(name) not in (None, False, "unquant"))
    return next((f"{name}={flags[name]}" for name in asking), None)


def quantized_by_checkpoint(folder: Path, flags: Mapping[str, Any]) -> str | None:
    """Return the method, and where the checkpoint states it."""
    overrides = flags.get("json_model_override_args") or {}
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} has no readable config.json: {error}") from error
    try:
        config |= json.loads(overrides) if isinstance(overrides, str) else overrides
    except (TypeError, ValueError) as error:
        raise InputError(f"SGLang's flag json_model_override_args={overrides!r} is not a JSON object.") from error
    for key in ("quantization_config", "compression_config"):
        if options := config.get(key):
            return f"{options.get('quant_method', 'an unnamed method')}, by the {key} of {folder}"
    return f"by the hf_quant_config.json of {folder}" if (folder / "hf_quant_config.json").is_file() else None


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
