"""A tokenizer that is published as Kimi's is: `tiktoken.model`, and code that must never run."""

import base64
import json

import pytest

from megatron_rl import InputError, check_tokenizers
from megatron_rl.bridges import load_tokenizer

# Words end before a capital, which the pattern that transformers assumes for such a file does not know.
CODE = r'''
raise SystemExit("The tokenizer's code has run.")

class Own:
    num_reserved_special_tokens = 4
    pat_str = "|".join([r"""\p{Han}+""", r""" ?\p{Lu}?[\p{L}&&[^\p{Lu}\p{Han}]]+""", r"""\s+|\S"""])
'''
MERGED = [b"aB", b"bc", b"ab", b"abc", b"cd", b" ab"]  # from id 256


@pytest.fixture
def folder(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + MERGED
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "tokenization_own.py").write_text(CODE)
    (tmp_path / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}[EOS]{% endfor %}")
    added = {"263": {"content": "[EOS]", "special": True}, "265": {"content": "<think>", "special": False}}
    options = {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}, "tokenizer_class": "Own"}
    options |= {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2"}))
    return tmp_path


def test_it_splits_words_by_the_pattern_in_the_code_and_merges_by_rank(folder):
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.encode("aBcd") == [ord("a"), ord("B"), 260]
    assert tokenizer.encode("abcd ab中") == [259, ord("d"), 261, *"中".encode()]
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "<think>ab"}], return_dict=False)
    assert (tokens, tokenizer.eos_token_id) == ([265, 258, 263], 263)
    assert tokenizer.decode([*tokens, *"中".encode()], skip_special_tokens=True) == "<think>ab中"
    assert check_tokenizers(folder, folder) == 266


def test_code_that_computes_its_pattern_is_refused_with_the_way_out(folder):
    (folder / "tokenization_own.py").write_text(CODE.replace('"|".join', "build"))
    with pytest.raises(InputError, match=r"never run.*pat_str.*Add a tokenizer\.json"):
        load_tokenizer(str(folder))
