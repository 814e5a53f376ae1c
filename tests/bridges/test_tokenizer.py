import shutil

import pytest

from megatron_rl import InputError, check_tokenizers
from tests.support.models import VOCAB
from tests.support.runs import save_tokenizer


def test_a_model_without_tokenizer_files_must_have_the_others_vocabulary_size(tiny, tmp_path):
    save_tokenizer(shutil.copytree(tiny("llama"), tmp_path / "ours"))
    bare = tiny("llama", vocab_size=50)
    for pair in ((tmp_path / "ours", bare), (bare, tmp_path / "ours")):
        with pytest.raises(InputError, match=f"{bare} has no tokenizer files"):
            check_tokenizers(*pair)
    assert check_tokenizers(tmp_path / "ours", tiny("qwen3")) is None
    assert check_tokenizers(tiny("llama"), bare) is None


def test_paths_may_start_at_home_or_here_and_bad_ones_are_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save_tokenizer(shutil.copytree(tiny("llama"), tmp_path / "ours"))
    assert check_tokenizers("~/ours", "./ours") == VOCAB
    for path in ("~/other", "./other", "~nobody-here/ours"):
        with pytest.raises(InputError, match="is not a folder"):
            check_tokenizers("ours", path)
    (tmp_path / "ours" / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="tokenizer of ours cannot be loaded"):
        check_tokenizers("ours", "ours")


def test_a_critic_may_add_tokens_but_not_move_any(tmp_path):
    save_tokenizer(tmp_path / "policy")
    save_tokenizer(tmp_path / "swapped", swap=True)
    padded = save_tokenizer(tmp_path / "reward")
    padded.add_special_tokens({"pad_token": "[PAD]"})
    padded.save_pretrained(tmp_path / "reward")
    assert check_tokenizers(tmp_path / "policy", tmp_path / "reward", may_add=True) == VOCAB
    for *pair, may_add in (("policy", "reward", False), ("reward", "policy", True), ("policy", "swapped", True)):
        with pytest.raises(InputError, match="differ"):
            check_tokenizers(*(tmp_path / name for name in pair), may_add=may_add)
