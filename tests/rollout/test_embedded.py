import asyncio
import json
import shutil
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
import transformers

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import EmbeddedEngine, RolloutEngine
from tests.support import reference
from tests.support.models import make_samples
from tests.support.workers import config

PROMPTS = [[3, 4, 5, 6, 7], [8], [9, 10, 11]]


@pytest.mark.parametrize("name", ["llama3-tied", "moe", "mixtral", "qwen2-moe", "granite", "glm", "deepseek"])
def test_the_sampler_and_the_trainer_agree_after_a_weight_update(tiny, name):
    engine = EmbeddedEngine(tiny(name), dtype="float32", device="cpu", batch_size=7)
    with MegatronWorker(config(tiny(name), optimizer={"lr": 0.01}, temperature=0.7)) as worker:
        worker.train_step(make_samples(), GRPOLoss())
        worker.update_weights(engine)
        groups = engine.generate(
            PROMPTS, samples_per_prompt=4, max_new_tokens=9, temperature=0.7, stop_token_ids=[1, 2, 3]
        )
        drawn = [(prompt, completion) for prompt, group in zip(PROMPTS, groups, strict=True) for completion in group]
        logprobs = worker.compute_logps([Sample(prompt=prompt, response=one.tokens) for prompt, one in drawn])
    reference.assert_logprobs_close(logprobs, [torch.tensor(one.logprobs) for _, one in drawn])
    assert {(one.stop_reason, one.weight_version) for _, one in drawn} == {("stop", 1), ("length", 1)}
    for _, one in drawn:
        assert not {1, 2, 3} & set(one.tokens[:-1])
        assert one.tokens[-1] in (1, 2, 3) if one.stop_reason == "stop" else len(one.tokens) == 9


def test_sampling_is_never_truncated_by_the_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 2, "top_p": 0.3}))
    engine = EmbeddedEngine(folder, dtype="float32", device="cpu", batch_size=8000)
    [group] = engine.generate([[5]], samples_per_prompt=8000, max_new_tokens=1)
    counts = Counter(completion.tokens[0] for completion in group)
    wanted = reference.distribution(reference.load(folder), Sample(prompt=[5], response=[0]))[0].exp().tolist()
    assert [counts[token] / 8000 for token in range(37)] == pytest.approx(wanted, abs=0.012)
    assert len(counts) == 37


def test_an_incomplete_update_stops_generation(tiny):
    engine = EmbeddedEngine(tiny("llama"), dtype="float32", device="cpu")
    with pytest.raises(InputError, match=r"prompts\[1\]"):
        engine.generate([[1], [37]], max_new_tokens=1)
    with pytest.raises(InputError, match="no place left for unknown"):
        engine.load_weights([{"unknown": torch.ones(1)}], version=1)
    with pytest.raises(InputError, match="left out"):
        engine.load_weights([{"model.norm.weight": torch.ones(32)}], version=1)
    with pytest.raises(InputError, match="did not finish"):
        engine.generate(PROMPTS, max_new_tokens=1)


def test_a_tied_engine_is_untied_for_an_adapter_on_its_embeddings(tiny):
    engine, lora = embedded(tiny("qwen3-tied")), {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}
    with MegatronWorker(config(tiny("qwen3-tied"), lora=lora, optimizer={"lr": 0.02})) as worker:
        for _ in range(2):
            worker.train_step(make_samples(), GRPOLoss())
            worker.update_weights(engine)
            [[drawn]] = engine.generate(PROMPTS[:1], max_new_tokens=8, stop_token_ids=[])
            wanted = worker.compute_logps([Sample(prompt=PROMPTS[0], response=drawn.tokens)])
            reference.assert_logprobs_close([torch.tensor(drawn.logprobs)], wanted)


def embedded(folder, **options):
    return EmbeddedEngine(folder, dtype="float32", device="cpu", **options)


def test_each_prompt_may_have_a_limit_of_its_own(tiny):
    engine = embedded(tiny("moe"), batch_size=5)
    groups = engine.generate(
        PROMPTS, samples_per_prompt=2, max_new_tokens=[1, 6, 3], stop_token_ids=[], return_routes=True
    )
    assert [[len(one.tokens) for one in group] for group in groups] == [[1, 1], [6, 6], [3, 3]]
    drawn = [(prompt, one) for prompt, group in zip(PROMPTS, groups, strict=True) for one in group]
    samples = [Sample(prompt=prompt, response=one.tokens, routed_experts=one.routed_experts) for prompt, one in drawn]
    wanted = reference.logprobs(reference.load(tiny("moe")), samples)
    reference.assert_logprobs_close([torch.tensor(one.logprobs) for _, one in drawn], wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": [1, 2]}, "2 limits for 3 prompts"),
        ({"max_new_tokens": [1, 0, 2]}, r"max_new_tokens\[1\]=0"),
        ({"max_new_tokens": 2.5}, "whole number"),
        ({"samples_per_prompt": 65_537}, "from 1 to 65,536"),
        ({"samples_per_prompt": 1e9}, "from 1 to 65,536"),
        ({"samples_per_prompt": True}, "whole number"),
    ],
)
def test_a_count_that_cannot_be_meant_is_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        embedded(tiny("llama")).generate(PROMPTS, **{"max_new_tokens": 1, **options})


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"seed": 10**30}])
def test_a_bad_batch_size_or_seed_is_refused(tiny, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}=.* whole number"):
        embedded(tiny("llama"), **options)


@pytest.mark.parametrize(
    ("name", "positions", "wanted"),
    [
        ("llama", 256, 256),
        ("llama-linear", 256, 1024),
        ("llama3-tied", 100, 100),
        ("qwen3-yarn", 80, 256),
        ("qwen3-yarn", 256, 256),
    ],
)
def test_the_context_follows_the_rope_scaling(tiny, name, positions, wanted):
    assert embedded(tiny(name, max_position_embeddings=positions)).context_tokens == wanted


@pytest.mark.parametrize("name", ["llama", "moe-mixed", "mixtral", "granite", "deepseek"])
def test_only_a_moe_can_return_routes_and_asking_draws_nothing(tiny, name):
    engine = embedded(tiny(name))
    before = engine.generator.get_state()
    assert engine.can_return_routes == (name != "llama")
    assert torch.equal(engine.generator.get_state(), before)


def test_a_moe_that_hands_its_experts_other_arguments_cannot_return_routes(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "intermediate_size_mlp": 16, "head_dim": 8, "vocab_size": 37}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes, **counts)).save_pretrained(tmp_path)
    engine = embedded(tmp_path)
    assert not engine.can_return_routes
    with pytest.raises(InputError, match="cannot see which experts"):
        engine.generate([[3]], max_new_tokens=1, return_routes=True)


def test_a_callers_autocast_changes_nothing(tiny):
    plain = embedded(tiny("moe")).generate(PROMPTS, max_new_tokens=4)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert embedded(tiny("moe")).generate(PROMPTS, max_new_tokens=4) == plain


def test_after_an_update_the_default_temperature_is_the_workers(tiny):
    engine = embedded(tiny("llama"))
    with MegatronWorker(config(tiny("llama"), temperature=0.5)) as worker:
        worker.update_weights(engine)
        drawn = [engine.generate([[3]], max_new_tokens=4)[0][0], asyncio.run(engine.complete([3], max_new_tokens=4))]
        [[given]] = engine.generate([[3]], max_new_tokens=4, temperature=1.0)
        *ours, other = worker.compute_logps([Sample(prompt=[3], response=one.tokens) for one in (*drawn, given)])
    reference.assert_logprobs_close(ours, [torch.tensor(one.logprobs) for one in drawn])
    assert (other - torch.tensor(given.logprobs)).abs().max() > 0.05


def test_a_users_own_engine_is_passed_the_workers_temperature_and_never_none(tiny):
    class Own(RolloutEngine):
        def generate(self, prompts, *, max_new_tokens, temperature=1.0, **options):
            return [[temperature]]

        def load_weights(self, buckets, *, version):
            pass

    @dataclass(frozen=True)
    class Frozen(Own):
        pass

    engine = Own()
    assert asyncio.run(engine.complete([3], max_new_tokens=1)) == 1
    with MegatronWorker(config(tiny("llama"), temperature=0.5)) as worker:
        worker.update_weights(engine)
        assert "sync/seconds" in worker.update_weights(Frozen())
    assert asyncio.run(engine.complete([3], max_new_tokens=1)) == 0.5
