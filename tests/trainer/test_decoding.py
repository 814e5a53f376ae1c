"""A reward gets the marks of reasoning and answers, and no other special token."""

import pytest
import tokenizers
import transformers

from megatron_rl.trainer.decoding import TurnDecoder
from megatron_rl.trainer.rewards import Attempt, last_number

MARKS = ["<think>", "</think>", "[THINK]", "[/THINK]", "<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>"]
OTHERS = ["<s>", "</s>", "<pad>", "<|start|>", "<|end|>", "<tool_call>"]


@pytest.fixture(scope="module")
def tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*MARKS, *OTHERS, "<|channel|>", "<|message|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def decode(tokenizer, response, prompt="<s>Say it."):
    return TurnDecoder(tokenizer).decode([tokenizer.encode(response)], tokenizer.encode(prompt))[0]


def test_without_marks_the_text_is_the_tokenizers_own(tokenizer):
    text = " né 答案 ".join(OTHERS)
    assert decode(tokenizer, text) == tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)
    assert decode(tokenizer, "3".join(MARKS) + "</s>") == "3".join(MARKS)


@pytest.mark.parametrize(
    ("prompt", "response", "reward"),
    [
        ("", r"<think>\boxed{3}</think>5</s>", 1),
        ("", "[THINK]5[/THINK]</s>", 0),
        ("", "<|begin_of_box|>5<|end_of_box|> in 3 steps", 1),
        ("", r"<|channel|>analysis<|message|>\boxed{3}<|end|><|start|>assistant<|channel|>final<|message|>5</s>", 1),
        ("", "<|channel|>analysis<|message|>5<|end|>", 0),
        ("<think>\n", r"\boxed{3}</think>5", 1),
        ("<think>\n", r"\boxed{5}</s>", 0),
        ("<seed:think>", r"\boxed{5}</s>", 0),
        ("<think>\n\n</think>\n\n", "5", 1),
        ("Use <think> tags.", "5", 1),
    ],
)
def test_only_what_follows_the_reasoning_is_graded(tokenizer, prompt, response, reward):
    assert last_number(Attempt(text=decode(tokenizer, response, prompt), stopped=True, label=5, row={})) == reward
