"""In True On-Policy mode a real server's log-probs equal the trainer's in every bit.

The `large` cases run with `make test-sglang ARGS="-m 'sglang and large'"`.
"""

import contextlib
import functools
import json
import math
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

from megatron_rl import InputError, MegatronWorker, RolloutError, Sample
from megatron_rl.compat.ray import loopback_ray
from megatron_rl.losses import GRPOLoss
from megatron_rl.ranks import broadcast
from megatron_rl.rollout import Truncation
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.loop import train
from tests.support import servers
from tests.support.interruptions import stalling
from tests.support.models import make_samples
from tests.support.on_policy import draw, exact_config, unequal
from tests.support.ranks import on_ranks
from tests.support.runs import in_this_process, make_run_folder, read_metrics, train_here
from tests.support.servers import KEYS, client, engine, proxy, sglang_python

pytestmark = pytest.mark.sglang
ROOT = Path(__file__).parents[2]
REWARD = "reward.name=tests.support.rewards:small_numbers"
SERVERS = {
    "llama3-tied": {},
    "qwen3": {"tp_size": 2},
    "moe": {"tp_size": 2, "enable_return_routed_experts": True},
    "qwen3-tied": {"tp_size": 4, "page_size": 16, "disable_overlap_schedule": True},  # it has two kv heads
}
FAMILIES = ["llama3-tied", "qwen3", "moe"]
FSDP = {"parallel": {"dp": 2}, "backend": "fsdp", "packing": {"max_tokens": 512}}
LAYOUTS = [
    {"parallel": {"tp": 2}},
    {"parallel": {"tp": 4}},
    {"parallel": {"pp": 2}},
    {"parallel": {"cp": 2}},
    {"parallel": {"dp": 2}},
    FSDP,
]


def case(name, sections, *marks):
    words = [f"{axis}{size}" for axis, size in sections["parallel"].items()]
    return pytest.param(name, sections, id="-".join([name, sections.get("backend", "megatron"), *words]), marks=marks)


CASES = [
    case("llama3-tied", {"parallel": {"pp": 2, "cp": 2}}),
    case("qwen3", {"parallel": {"tp": 4}}),
    case("moe", {"parallel": {"tp": 2, "dp": 2, "ep": 2}}),
    case("moe", FSDP),
    *(
        case(name, sections, pytest.mark.large)
        for name in FAMILIES
        for sections in LAYOUTS
        if (name, sections) not in (("qwen3", {"parallel": {"tp": 4}}), ("moe", FSDP))
    ),
    case("moe", {"parallel": {"dp": 2, "ep": 2}}, pytest.mark.large),
    case("qwen3-tied", {"parallel": {"dp": 2}}, pytest.mark.large),
]


@pytest.fixture(scope="module")
def exact(tiny):
    """`exact("moe")` is a shared server, with any weights. Its `samples` were drawn from the checkpoint's."""

    @functools.cache
    def get(name):
        flags = {"true_on_policy": True, "dtype": "bfloat16", "chunked_prefill_size": 32, **SERVERS[name]}
        process = cleanup.enter_context(contextlib.closing(servers.start(tiny(name), **flags)))
        with engine(url := process.wait(240), true_on_policy=True) as sampler:
            return SimpleNamespace(url=url, model=tiny(name), samples=draw(sampler))

    with contextlib.ExitStack() as cleanup:
        yield get


@pytest.mark.parametrize(("name", "sections"), CASES)
def test_no_logprob_differs_before_or_after_a_weight_update(exact, name, sections):
    server = exact(name)
    url, samples, options = server.url, server.samples, exact_config(server.model, **sections)

    def run():
        with MegatronWorker(options) as worker, engine(url, true_on_policy=True) as sampler:
            logprobs = worker.compute_logps(samples)
            worker.train_step(samples[:16], GRPOLoss())
            worker.update_weights(sampler)
            fresh = broadcast(draw(sampler) if dist.get_rank() == 0 else None)
            return logprobs, fresh, worker.compute_logps(fresh), worker.compute_logps(samples[:8])

    logprobs, fresh, updated, stale = on_ranks(options.parallel.world_size, run)[0]
    assert (unequal(logprobs, samples), unequal(updated, fresh)) == ((0, 1024), (0, 1024))
    assert unequal(stale, samples[:8])[0] > 100  # the step did change the weights


def test_with_the_mode_off_most_logprobs_differ_and_that_server_is_refused(tiny, tmp_path, monkeypatch):
    with contextlib.closing(servers.start(tiny("qwen3"), dtype="bfloat16")) as process:
        url, refusal = process.wait(240), r"runs SGLang's own kernels.*serve\.py --true-on-policy"
        with engine(url) as sampler, MegatronWorker(exact_config(tiny("qwen3"), true_on_policy=False)) as worker:
            samples = draw(sampler)
            assert unequal(worker.compute_logps(samples), samples)[0] > 500
        with pytest.raises(InputError, match=refusal):
            engine(url, true_on_policy=True)
        monkeypatch.chdir(make_run_folder(tmp_path))
        monkeypatch.setenv("SGLANG_API_KEY", KEYS["api_key"])
        with pytest.raises(InputError, match=refusal):
            train_here("true_on_policy=true", f"rollout.sglang={{urls: ['{url}']}}")
        assert not Path("out").exists()


def test_a_server_skips_the_tuning_that_would_end_it_on_blackwell(exact):
    flags = client(exact("llama3-tied").url).call("/server_info", admin=False)
    assert flags["disable_flashinfer_autotune"] is True


def test_the_routes_are_the_trainers_own(exact):
    server = exact("moe")
    with MegatronWorker(exact_config(server.model)) as worker, engine(server.url, true_on_policy=True) as sampler:
        worker.update_weights(sampler)
        metrics = worker.train_step(draw(sampler, 2, 2, 4, return_routes=True), GRPOLoss())
    assert (metrics["logprob_gap/max"], metrics["routing/mismatch"]) == (0, 0)


def test_tokens_are_drawn_as_often_as_their_logprobs_say_and_greedy_decoding_takes_the_likeliest(exact):
    with engine(exact("llama3-tied").url, true_on_policy=True) as sampler:
        [drawn] = sampler.generate([[5, 9]], samples_per_prompt=1000, max_new_tokens=1, temperature=0.3)
        [[greedy]] = sampler.generate([[5, 9]], max_new_tokens=1, truncation=Truncation(top_k=1))
    counts = Counter((one.tokens[0], math.exp(one.logprobs[0])) for one in drawn)
    assert len(counts) == len(dict(counts.keys())) > 1
    assert 0.95 < sum(chance for _, chance in counts) < 1.00001
    for (_, chance), count in counts.items():
        assert abs(count - 1000 * chance) < 6 * math.sqrt(1000 * chance) + 3
    assert greedy.tokens == [max(counts, key=lambda pair: pair[1])[0]]


def test_the_first_update_refuses_a_model_that_differs_by_rounding_whatever_verify_says(exact, tiny):
    options = exact_config(tiny("llama3-tied", rms_norm_eps=1e-4))
    with MegatronWorker(options) as worker, engine(exact("llama3-tied").url, true_on_policy=True, verify="none") as one:
        with pytest.raises(RolloutError, match=r"between its prefill and the trainer, \d+ of 31 log-probs differ"):
            worker.update_weights(one)
        with pytest.raises(InputError, match="The last weight update failed"):
            one.generate([[3]], max_new_tokens=1)
    client(exact("llama3-tied").url).unpause()


def test_an_interrupted_response_equals_the_trainer_at_each_tokens_version(exact, monkeypatch):
    server, prompt = exact("llama3-tied"), [3, 4, 5]
    options = exact_config(server.model, optimizer={"lr": 0.02})
    with MegatronWorker(options) as worker, stalling(server, monkeypatch, true_on_policy=True) as run:
        worker.update_weights(run.engine)
        worker.train_step(make_samples(), GRPOLoss())
        freeze = run.stall(1)
        drawing = run.pool.submit(run.engine.generate, [prompt], max_new_tokens=40, stop_token_ids=[])
        freeze()
        worker.update_weights(run.engine, interrupt=True)
        [[drawn]] = drawing.result(60)
        [new] = worker.compute_logps([Sample(prompt=prompt, response=drawn.tokens)])
    with MegatronWorker(options) as worker:
        [old] = worker.compute_logps([Sample(prompt=prompt, response=drawn.tokens)])
    [(start, _)] = drawn.updates
    assert drawn.logprobs == old[:start].tolist() + new[start:].tolist() != new.tolist()


def test_the_first_update_refuses_decoding_that_is_one_bit_off(exact):
    server = exact("llama3-tied")

    def change_a_bit(route, body):
        if route == "/generate" and body["sampling_params"]["max_new_tokens"]:
            reply = client(server.url).call(route, body, admin=False)
            last = reply["meta_info"]["output_token_logprobs"][-1]
            last[0] = float(np.nextafter(np.float32(last[0]), np.float32(0)))
            return 200, json.dumps(reply)

    with (
        proxy(server.url, change_a_bit) as (url, _),
        MegatronWorker(exact_config(server.model)) as worker,
        engine(url, true_on_policy=True) as sampler,
        pytest.raises(RolloutError, match="between its decoding and its prefill, 1 of 16 log-probs differ"),
    ):
        worker.update_weights(sampler)
    client(server.url).unpause()


@pytest.mark.parametrize(
    ("of_worker", "of_engine", "message"),
    [
        ({}, False, "worker has true_on_policy=True and the SGLangEngine has true_on_policy=False"),
        ({"true_on_policy": False}, True, "worker has true_on_policy=False"),
        ({"dtype": "float32"}, True, "the worker has float32 and the SGLangEngine has bfloat16"),
    ],
)
def test_an_update_between_unlike_sides_is_refused_and_touches_no_server(exact, of_worker, of_engine, message):
    server = exact("llama3-tied")
    with (
        proxy(server.url) as (url, routes),
        MegatronWorker(exact_config(server.model, **of_worker)) as worker,
        engine(url, true_on_policy=of_engine) as sampler,
        pytest.raises(InputError, match=message),
    ):
        worker.update_weights(sampler)
    assert set(routes) == {"/server_info", "/model_info"}


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("qwen3", {"enable_lora": True}, "not proven with SGLang's flag enable_lora"),
        ("qwen3", {"dtype": "float16"}, "does not cover torch.float16"),
        ("qwen2", {}, "does not cover model_type='qwen2'"),
        ("qwen3-yarn", {}, "does not cover rope_type='yarn'"),
    ],
)
def test_a_server_that_cannot_be_exact_ends_and_says_why(tiny, name, flags, message):
    with (
        contextlib.closing(servers.start(tiny(name), true_on_policy=True, **flags)) as process,
        pytest.raises(RolloutError, match=f"(?s)ended while it started.*{message}"),
    ):
        process.wait(240)


def gaps_of_a_run(example, *overrides):
    overrides = ("true_on_policy=true", "device=cpu", "model.dtype=bfloat16", "output_dir=out", *overrides)
    train(read_config(ROOT / "examples" / example, list(overrides)))
    lines = read_metrics(Path("out"))
    assert any(line["grad_norm"] for line in lines[:-1])
    return [line["logprob_gap/max"] for line in lines]


def test_a_run_has_no_gap_on_a_server_that_it_launches_beside_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    options = ["model.path=model", "data.path=prompts.jsonl", "rollout.max_new_tokens=4", "optimizer.lr=1e-2", REWARD]
    options += [f"rollout.sglang.python={sglang_python()}", "rollout.sglang.flags={skip-tokenizer-init: true}"]
    with loopback_ray():
        assert gaps_of_a_run("demo_sglang.yaml", *options, "temperature=0.7", "steps=4") == [0.0] * 4


@pytest.mark.large
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("served", [False, True], ids=["embedded", "sglang"])
def test_the_demo_has_no_gap(tmp_path, monkeypatch, served):
    monkeypatch.chdir(tmp_path)
    options = [f"data.path={ROOT}/examples/data/arithmetic.jsonl", "steps=3"]
    options += [f"rollout.sglang.python={sglang_python()}"] * served
    with loopback_ray() if served else in_this_process():
        assert gaps_of_a_run("demo.yaml", *options) == [0.0] * 3
