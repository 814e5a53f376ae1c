"""What a model's token ids mean: whether they are another model's, and which one ends a text."""

import os
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import locate, read_json
from megatron_rl.bridges.companions import TOKENIZER_CONFIG
from megatron_rl.bridges.tiktoken_files import RANKS_FILE, is_tiktoken, load_tiktoken
from megatron_rl.errors import InputError

_IS_CODE = (
    "It is code, which is never run. In a copy of the model's folder, add a tokenizer.json, "
    f"and remove auto_map from {TOKENIZER_CONFIG}."
)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", RANKS_FILE)
_LOADED = (
    *("config.json", "tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *(RANKS_FILE, "tokenization*.py", "chat_template.jinja"),
)


def load_tokenizer(path: str) -> Any:
    """Return the tokenizer of a folder or a hub name. No code of the model is run."""
    return _build(locate(path, _LOADED), path, path)


def check_tokenizers(
    student: str | os.PathLike[str], teacher: str | os.PathLike[str], *, may_add: bool = False
) -> int | None:
    """Refuse two models whose token-to-id maps differ, and return how many ids those maps span.

    Return None if either model has no tokenizer files. If only one has them, the vocabularies must be equally large.
    With `may_add`, the second model may have further tokens, as a reward model often has one for padding.
    """
    ours, theirs = _vocabulary(os.fspath(student)), _vocabulary(os.fspath(teacher))
    if (ours is None) != (theirs is None):
        configs = [read_json(locate(path, ["config.json"]) / "config.json") for path in (student, teacher)]
        sizes = [(config.get("text_config") or {}).get("vocab_size", config.get("vocab_size")) for config in configs]
        if sizes[0] != sizes[1]:
            raise InputError(
                f"{student} has vocab_size={sizes[0]} and {teacher} has {sizes[1]}, so their token ids may differ. "
                f"{student if ours is None else teacher} has no tokenizer files to compare. Save its tokenizer there."
            )
    if ours is None or theirs is None:
        return None
    added = set() if may_add else theirs.items() - ours.items()
    if differing := sorted(ours.items() - theirs.items() | added, key=lambda item: item[::-1]):
        token = differing[0][0]
        raise InputError(
            f"The tokenizers of {student} and {teacher} differ: {token!r} is id {ours.get(token)} in the first and "
            f"{theirs.get(token)} in the second. Both read the same token ids, so they need one tokenizer."
        )
    return max(ours.values()) + 1


def eos_token_id(folder: Path) -> int | None:
    """Return the tokenizer's EOS. Most configs give its id, also where loading would need code or another package."""
    config = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).is_file() else {}
    eos = eos["content"] if isinstance(eos := config.get("eos_token"), dict) else eos
    for index, token in (config.get("added_tokens_decoder") or {}).items():
        if token["content"] == eos:
            return int(index)
    if (tokenizer := _load(folder, "the model", (*_VOCABULARIES, "tekken.json", "vocab.txt"))) is not None:
        return tokenizer.eos_token_id
    if eos is not None:
        raise InputError(f"{TOKENIZER_CONFIG} gives no id for {eos!r}.")
    return None


def _vocabulary(path: str) -> dict[str, int] | None:
    return None if (tokenizer := _load(locate(path, _LOADED), path)) is None else tokenizer.get_vocab()


def _load(folder: Path, name: str, vocabularies: tuple[str, ...] = _VOCABULARIES) -> Any:
    if not any((folder / file).exists() for file in vocabularies):  # transformers may then make up an empty one
        return None
    return _build(folder, folder, name)


def _build(folder: Path, source: str | Path, name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        if is_tiktoken(folder):
            return load_tiktoken(folder)
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises this very class
        reason = _IS_CODE if "trust_remote_code" in str(error) else error  # transformers advises running it
        raise InputError(f"The tokenizer of {name} cannot be loaded: {reason}") from error
