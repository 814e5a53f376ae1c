"""Build the tokenizer of Kimi and Moonlight, which is published as `tiktoken.model` and as code. No code is run.

transformers can convert that file too, but splits a text into words by Llama 3's rule, and so gives other tokens.
"""

import ast
import base64
from pathlib import Path
from typing import Any

from megatron_rl.bridges.checkpoint import read_json
from megatron_rl.bridges.companions import TOKENIZER_CONFIG, tokenizer_code
from megatron_rl.errors import InputError

RANKS_FILE = "tiktoken.model"
_KEPT = ("bos_token", "eos_token", "pad_token", "unk_token", "additional_special_tokens", "model_max_length")


def is_tiktoken(folder: Path) -> bool:
    is_only_form = (folder / RANKS_FILE).is_file() and not (folder / "tokenizer.json").exists()
    return is_only_form and (file := folder / TOKENIZER_CONFIG).is_file() and bool(tokenizer_code(read_json(file)))


def load_tiktoken(folder: Path) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    config = read_json(folder / TOKENIZER_CONFIG)
    pattern, reserved = _constants(folder / tokenizer_code(config)[0])
    ranks = _ranks(folder / RANKS_FILE)
    tokenizer = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    named = config.get("added_tokens_decoder") or {}
    ids = range(len(ranks), max([len(ranks) + reserved, *(int(index) + 1 for index in named)]))
    added = [named.get(str(index), {"content": f"<|reserved_token_{index}|>"}) for index in ids]
    tokenizer.add_tokens(
        [AddedToken(one["content"], special=bool(one.get("special")), normalized=False) for one in added]
    )
    if tokenizer.get_vocab_size() != ids.stop:
        raise InputError(f"{TOKENIZER_CONFIG} adds a token twice, or one that {RANKS_FILE} has.")
    options = {
        key: value["content"] if isinstance(value := config[key], dict) else value for key in _KEPT if key in config
    }
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **options)


def _constants(file: Path) -> tuple[str, int]:
    """Read the pattern of a word, and the number of special tokens, from the text of the tokenizer's code."""
    try:
        assignments = (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Assign))
        values = {ast.unparse(node.targets[0]): node.value for node in assignments}
        return _text(values["pat_str"]), int(ast.literal_eval(values["num_reserved_special_tokens"]))
    except (OSError, SyntaxError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"It is code, which is never run, and {file.name} does not spell out pat_str and "
            f"num_reserved_special_tokens ({error!r}). Add a tokenizer.json to a copy of the model's folder."
        ) from error


def _text(node: ast.expr) -> str:
    """A string, or `"|".join([...])` of several."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "join":
        return str.join(ast.literal_eval(node.func.value), ast.literal_eval(node.args[0]))
    return str(ast.literal_eval(node))


def _ranks(file: Path) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its id. `tokenizers` writes each byte as a printable character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters, lines = bytes_to_unicode(), (line.split() for line in file.read_bytes().splitlines() if line)
    return {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins the two neighbours that make the token of the lowest rank, however they divide that token."""
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in ranks and right in ranks]
