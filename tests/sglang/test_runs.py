"""The trainer on SGLang, by its config alone."""

import asyncio
import itertools
import sys
import threading
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import transformers

from megatron_rl import RolloutError
from megatron_rl.compat.ray import loopback_ray
from megatron_rl.rollout import SGLangEngine
from megatron_rl.trainer.checkpoints import Checkpoints
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.loop import train
from tests.support import reference
from tests.support.models import save_model
from tests.support.runs import in_this_process, make_run_folder, read_metrics, save_tokenizer
from tests.support.servers import KEYS, proxy, sglang_python

pytestmark = pytest.mark.sglang
ROOT = Path(__file__).parents[2]
TINY = ["device=cpu", "data.path=prompts.jsonl", "output_dir=out", "rollout.max_new_tokens=4", "optimizer.lr=1e-2"]
REWARD = "reward.name=tests.support.rewards:small_numbers"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    for name, key in KEYS.items():
        monkeypatch.setenv(f"SGLANG_{name.upper()}", key)
    monkeypatch.setenv("SGLANG_TEACHER_API_KEY", KEYS["api_key"])

    def start(example, model, *overrides):
        train(read_config(ROOT / "examples" / example, [*TINY, f"model.path={model}", *overrides]))
        assert "secret" not in Path("out/run.yaml").read_text()
        lines = [line for line in read_metrics(Path("out")) if line["step"]]
        return {name: [line.get(name) for line in lines] for name in lines[-1]}

    return start


def descendants():
    return {one.pid for one in psutil.Process().children(True) if one.name().startswith("sglang")}


def test_the_demo_learns_on_a_server_that_it_launches_beside_itself_and_stops(run, tmp_path):
    others = descendants()
    with loopback_ray():
        launch = [f"rollout.sglang.python={sglang_python()}", "rollout.sglang.flags={skip-tokenizer-init: true}"]
        metrics = run(
            "demo_sglang.yaml",
            "model",
            REWARD,
            *launch,
            "eval={data: {path: prompts.jsonl}, samples_per_prompt: 8}",
            "steps=10",
        )
        assert descendants() == others
        with pytest.raises(RolloutError, match=r"(?s)ended while it started.*has no SGLang"):
            SGLangEngine.launch(tmp_path / "model")
    assert fmean(metrics["reward/mean"][-3:]) > metrics["reward/mean"][0] + 0.3
    assert max(metrics["logprob_gap/max"]) < 1e-4
    assert metrics["rollout/staleness"] == [0] * 10
    assert metrics["eval/seen/reward/mean"][-1] > metrics["reward/mean"][0] + 0.3


def test_a_colocated_moe_replays_unasked_and_is_saved_though_an_error_finds_it_offloaded(run, monkeypatch):
    save_tokenizer(save_model("moe", "moe"))
    launch = [f"rollout.sglang.python={sglang_python()}", "rollout.sglang.flags={skip-tokenizer-init: true}"]
    grade, calls = Grader.grade, itertools.count(1)
    monkeypatch.setattr(Grader, "grade", lambda *call: 1 / 0 if next(calls) == 3 else grade(*call))
    with pytest.raises(ZeroDivisionError):
        run("demo_sglang.yaml", "moe", REWARD, *launch, "steps=3")
    # This metric is reported only under replay. Both sides are in fp32.
    assert [line["routing/mismatch"] for line in read_metrics(Path("out"))] == [0, 0]
    assert Checkpoints("out/checkpoints").latest().step == 2


# Timing decides which groups a step takes, so no seed repeats these runs. They are long enough for the reward to rise
# by about 0.65, with a standard deviation of 0.05. OPSM takes longer, since its clip bounds the gap to the sampler.
@pytest.mark.parametrize(
    ("corrections", "steps"), [("[]", 20), ("[{name: opsm, delta: 0.1}]", 28)], ids=["none", "opsm"]
)
def test_the_demo_learns_from_rollouts_that_are_up_to_four_steps_old(run, served, corrections, steps):
    server = served("llama3-tied")
    options = [f"rollout.sglang={{urls: ['{server.url}']}}", "rollout.max_staleness=4", f"steps={steps}"]
    with in_this_process():
        metrics = run(
            "demo.yaml", server.model, REWARD, *options, "optimizer.lr=5e-3", f"loss.corrections={corrections}"
        )
    assert 0 == metrics["rollout/staleness"][0] < max(metrics["rollout/staleness"]) <= 4
    assert metrics["logprob_gap/max"][0] < 1e-4 < max(metrics["logprob_gap/max"])
    assert any(ratio != pytest.approx(1, abs=1e-4) for ratio in metrics["ratio"]) == ("opsm" in corrections)
    assert fmean(metrics["reward/mean"][-3:]) > metrics["reward/mean"][0] + 0.3


def test_a_slow_episode_holds_up_no_earlier_step_and_replays_its_routes_of_two_versions(run, served, monkeypatch):
    async def rollout(episode, task):
        is_slow = next(episodes) == 0
        first = await episode.generate(max_new_tokens=2, stop_token_ids=[])
        while is_slow and len(read_metrics(Path("out")) if Path("out/metrics.jsonl").exists() else []) < 2:
            await asyncio.sleep(0.05)
        second = await episode.generate(max_new_tokens=2, stop_token_ids=[])
        versions.extend([first.weight_version, second.weight_version] * is_slow)
        return episode.sample(reward=second.tokens[0])

    server, episodes, versions = served("moe"), itertools.count(), []
    monkeypatch.setattr(sys.modules[__name__], "rollout", rollout, raising=False)
    options = [f"rollout.sglang={{urls: ['{server.url}']}}", f"rollout.function={__name__}:rollout", "steps=4"]
    options += ["rollout.max_staleness=2", "rollout.prompts_per_step=1", "rollout.samples_per_prompt=4"]
    with in_this_process():
        metrics = run("demo.yaml", server.model, *options, "loss.corrections=[]")
    assert versions[0] == 0 < versions[1]
    assert metrics["rollout/weight_version"][2] == 0
    assert metrics["routing/mismatch"][0] == 0
    assert metrics["is_weight"][0] == pytest.approx(1, abs=1e-4) != metrics["is_weight"][2]


def test_sets_are_drawn_together_each_with_its_settings_and_training_with_none(run, served):
    server, asked, both = served("llama3-tied"), set(), threading.Barrier(2, timeout=30)

    def meet(route, body):
        if route == "/generate" and (params := body["sampling_params"])["max_new_tokens"]:
            asked.add(tuple(params[name] for name in ("temperature", "top_k", "top_p", "max_new_tokens", "n")))
            if not body["return_logprob"]:
                both.wait()

    Path("held_out.jsonl").write_text('{"prompt": "say 7"}')
    options = ["eval={temperature: 0.6, top_p: 0.95, top_k: 20, samples_per_prompt: 3}", "packing.max_tokens=16"]
    options += ["eval.sets.a={data: {path: held_out.jsonl}, temperature: 0, max_new_tokens: 40}"]
    options += ["eval.sets.b.data.path=held_out.jsonl", "rollout.samples_per_prompt=8", "steps=1"]
    options += ["data.system_prompt=null"]
    with proxy(server.url, meet) as (url, _), in_this_process():
        metrics = run("demo.yaml", server.model, REWARD, f"rollout.sglang={{urls: ['{url}']}}", *options)
    assert asked == {(1, 1, 1, 40, 1), (0.6, 20, 0.95, 4, 3), (1, -1, 1, 4, 8)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(server.model)
    tokens = reference.greedy(reference.load("out/model"), tokenizer.encode("user say 7 assistant"), 40)
    small = sum(word.isdigit() and int(word) < 10 for word in tokenizer.decode(tokens).split())
    assert (metrics["eval/a/reward/mean"], metrics["eval/a/response/mean_tokens"]) == ([small / 4], [len(tokens)])


def test_a_tools_output_is_read_and_routed_but_not_trained_on(run, served, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    server = served("moe")
    options = [f"rollout.sglang={{urls: ['{server.url}']}}", "rollout.function=examples.calculator:rollout"]
    options += ["rollout.replay_routes=true", "rollout.max_new_tokens=18", "rollout.prompts_per_step=1", "steps=2"]
    with in_this_process():
        metrics = run("demo.yaml", server.model, REWARD, *options)
    assert max(metrics["logprob_gap/max"]) < 1e-4
    assert metrics["routing/mismatch"] == [0, 0]
    assert metrics["tokens/trained"][0] == 8 * (metrics["response/mean_tokens"][0] - 3)


@pytest.mark.parametrize(
    ("example", "options", "name"),
    [("distill.yaml", ["loss.top_k=8"], "divergence"), ("demo.yaml", ["teacher.advantage_coef=1"], "loss")],
)
def test_a_served_teacher_teaches_as_one_on_the_workers_does(run, restored, example, options, name):
    server, options = restored("qwen3"), [*options, "reward.name=none", "rollout.prompts_per_step=2", "steps=2"]
    with in_this_process():
        served = run(example, "model", f"teacher={{sglang: {{urls: ['{server.url}']}}}}", *options)
        local = run(example, "model", f"teacher={{path: '{server.model}'}}", *options)
    assert served[name] == pytest.approx(local[name], rel=1e-3)
    assert served[name][0] > 0.01
