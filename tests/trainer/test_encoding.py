"""Where a prompt's tokens end and a response's begin, and the forms that only some templates take."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from megatron_rl import InputError
from megatron_rl.trainer.data import DataConfig, PromptFile
from tests.support.templates import byte_tokenizer

ASK, REPLY = {"role": "user", "content": "One?"}, {"role": "assistant", "content": "First."}
TURNS = "{% for m in messages %}{{ m.role }}:BODY</s>{% endfor %}{{ 'assistant:' if add_generation_prompt else '' }}"


@pytest.fixture
def load(tmp_path):
    def read(*records, **options):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
        return PromptFile(DataConfig(path=tmp_path / "rows.jsonl", **options), with_responses=True)

    return read


def whole_text(data, tokenizer):
    [sample] = data.demonstration(data.rows[0], tokenizer)
    return tokenizer.decode([*sample.prompt, *sample.response])


@pytest.mark.parametrize(
    ("prompt", "response", "wanted"),
    [("a:", "b", ["▁", "a", ":", "b"]), ("a", "b", ["▁", "a", "▁", "b"])],
    ids=["as-in-the-whole-text", "apart-where-the-two-would-merge"],
)
def test_a_response_is_tokenized_after_the_prompts_own_tokens(load, prompt, response, wanted):
    vocabulary = {token: at for at, token in enumerate(["</s>", "▁", "a", "b", ":", "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    data = load({"prompt": prompt, "response": response}, chat_template=False)
    [sample] = data.demonstration(data.rows[0], tokenizer)
    assert sample.prompt.tolist() == tokenizer(prompt)["input_ids"]
    assert tokenizer.convert_ids_to_tokens([*sample.prompt, *sample.response]) == [*wanted, "</s>"]


def test_a_template_that_takes_only_text_gets_a_call_and_its_result_as_text(load):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    body = "{{ '' + m.content }}{% for call in m.tool_calls %}{{ '' + call.function.arguments }}{% endfor %}"
    data = load({"messages": [ASK, call, {"role": "tool", "content": {"b": 2}}, REPLY]})
    wanted = 'user:One?</s>assistant:{"a": 1}</s>tool:{"b": 2}</s>assistant:First.</s>'
    assert whole_text(data, byte_tokenizer(TURNS.replace("BODY", body))) == wanted


def test_a_template_that_always_opens_the_next_turn_does_not_have_that_trained(load):
    data, tokenizer = load({"messages": [ASK, REPLY]}), byte_tokenizer("llama3_1_v2")
    assert whole_text(data, tokenizer).endswith("First.<|eot_id|>")
    assert tokenizer.convert_ids_to_tokens(sorted(data.end_token_ids(tokenizer))) == ["</s>", "<|eot_id|>"]


def test_a_thinking_block_of_another_name_is_not_opened_twice(load):
    tokenizer = byte_tokenizer("gemma4_v10")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|channel>"]})
    with pytest.raises(InputError, match="prompt has turned off"):
        whole_text(load({"messages": [ASK, REPLY | {"reasoning_content": "Hm."}]}), tokenizer)


def test_each_row_has_its_own_response_and_teachers_prompt_whichever_was_checked_last(load):
    records = [{"prompt": "Q", "hint": f"hint {n}", "response": f"answer {n}"} for n in range(2)]
    data, tokenizer = (
        load(*records, teacher_prompt_key="hint"),
        byte_tokenizer(TURNS.replace("BODY", "{{ m.content }}")),
    )
    rows = list(data.rows)
    assert all(data.fits(row, tokenizer, 99, with_response=True) for row in rows)
    samples = [sample for row in rows for sample in data.demonstration(row, tokenizer)]
    assert [(tokenizer.decode(one.teacher_prompt), tokenizer.decode(one.response)) for one in samples] == [
        (f"user:hint {n}</s>assistant:", f"answer {n}</s>") for n in range(2)
    ]
