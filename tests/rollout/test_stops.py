import asyncio
import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from megatron_rl import InputError
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.rollout.stops import StopStrings
from tests.support.models import save_model
from tests.support.runs import save_tokenizer

WORDS = ["a", "ab", "</tool>", "<|end|>", " ", " .", "\n", "é", "日本", "本語", "🙂", "b🙃"]


def text(rng, count):
    return "".join(rng.choices(WORDS, k=count))


def byte_level():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([text(random.Random(0), 2000).replace("<|end|>", "")], trainer)
    return core


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁a", "本"]
    vocab = {piece: at for at, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocab, [("a", "b"), ("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_a_response_ends_on_the_first_token_whose_decoded_prefix_has_a_stop_string(tmp_path, build):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=build(), eos_token="<|end|>")
    tokenizer.save_pretrained(tmp_path)
    strings, rng, found = StopStrings(str(tmp_path)), random.Random(0), 0
    for _ in range(300):
        tokens, source = tokenizer.encode(text(rng, 12)), text(rng, 12)
        stop = [source[start : start + rng.randint(1, 5)] for start in rng.sample(range(len(source)), 2)]
        prefixes = (
            tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False) for end in range(len(tokens) + 1)
        )
        wanted = next((end for end, prefix in enumerate(prefixes) if any(one in prefix for one in stop)), None)
        matcher, size, ours = strings.matchers(stop)(), rng.randint(1, 9), None
        for start in range(0, len(tokens), size):
            if count := matcher.feed(tokens[start : start + size]):
                ours = start + count
                break
        assert ours == wanted, (stop, tokens)
        found += wanted is not None
    assert 100 < found < 290


def test_the_embedded_engine_ends_tokens_logprobs_and_routes_there_and_searches_no_prompt(tmp_path):
    tokenizer = save_tokenizer(save_model(tmp_path, "moe"))
    engine = EmbeddedEngine(tmp_path, dtype="float32", device="cpu")
    options = {"max_new_tokens": 12, "stop_token_ids": [], "return_routes": True}
    with engine._seeded(0):
        [[whole]] = engine.generate([[7, 8]], **options)
    stop = [
        "never",
        tokenizer.decode([7, 8]),
        tokenizer.decode([8, whole.tokens[0]]),
        tokenizer.decode(whole.tokens[3:6]),
    ]
    with engine._seeded(0):
        cut = asyncio.run(engine.complete([7, 8], stop=stop, **options))
    assert (cut.tokens, cut.logprobs, cut.stop_reason) == (whole.tokens[:6], whole.logprobs[:6], "stop")
    assert cut.routed_experts.equal(whole.routed_experts[:7])
    with engine._seeded(0):
        [[last]] = engine.generate([[7, 8]], stop=stop[-1], max_new_tokens=6, stop_token_ids=[])
    assert last.stop_reason == "stop"


@pytest.mark.parametrize("stop", ["", ["a", ""], [3], 3, b"a", "\ud800"])
def test_a_stop_that_is_no_text_is_refused(stop):
    with pytest.raises(InputError, match="must be a text or a list of texts"):
        StopStrings("unread").matchers(stop)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_model_without_a_tokenizer_takes_no_stop_string(tmp_path, name):
    with pytest.raises(InputError, match="tokenizer"):
        StopStrings(save_model(tmp_path, name)).matchers("a")
