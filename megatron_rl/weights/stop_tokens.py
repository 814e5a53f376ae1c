"""Make an exported model stop where it was trained to. transformers and SGLang read that in its generation config."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.bridges.companions import GENERATION_FILE
from megatron_rl.bridges.tokenizer import eos_token_id
from megatron_rl.errors import InputError


def add_stop_tokens(folder: Path, stops: Sequence[int]) -> None:
    """Add the tokenizer's EOS and `stops` to the folder's own stop tokens, and keep its other settings.

    They stay plain JSON, since transformers refuses to save many published settings that it loads.
    """
    from transformers import GenerationConfig

    try:
        settings, exists = read_json(folder / GENERATION_FILE), True
    except InputError:  # transformers, too, then takes them from config.json
        made = GenerationConfig.from_model_config(read_json(folder / "config.json"))
        settings, exists = json.loads(made.to_json_string()), False
    try:
        eos = eos_token_id(folder)
    except InputError as error:  # no reason to lose the weights
        warnings.warn(f"The export stops at the tokenizer's EOS only if stop_token_ids has it. {error}", stacklevel=1)
        eos = None
    own = own if isinstance(own := settings.get("eos_token_id"), list) else [own]
    ids = [one for one in dict.fromkeys([*own, eos, *stops]) if one is not None]
    if not exists or not set(ids) <= set(own):
        settings.pop("_from_model_config", None)  # it lets transformers 4 go back to config.json
        text = json.dumps(settings | {"eos_token_id": ids or None}, indent=2)
        (folder / GENERATION_FILE).write_text(text + "\n", encoding="utf-8")
