"""What a run measures, and what it does about uniform groups, failed rewards and a sampler that is off."""

import itertools
import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges.registry import read_family
from megatron_rl.losses import LossBase, LossOutput, Metric
from megatron_rl.rollout import EmbeddedEngine
from tests.support.models import save_model
from tests.support.runs import (
    all_drawn_ahead,
    in_this_process,
    make_run_folder,
    read_metrics,
    save_tokenizer,
    train_here,
    untimed,
)

REWARD = "reward.name=tests.support.rewards:small_numbers"
HELD_OUT = "eval.data.path=held_out.jsonl"
REWARDS = """\
import itertools

calls, scores = itertools.count(), iter([0, 1, 3, 2, 1])

def varies_on_odd_rows(attempt):
    return next(calls) % 2 * (attempt.label % 2)

def fails_on_even_rows(attempt):
    return next(calls) % 2 / (attempt.label % 2)

def the_label(attempt):
    return attempt.label

def fails_on_zero(attempt):
    return attempt.label * attempt.label / attempt.label

def peaks_at_the_second_step(attempt):
    return next(scores) if attempt.label == 7 else 0
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("own_rewards.py").write_text(REWARDS)
    Path("held_out.jsonl").write_text(json.dumps({"question": "say 7", "label": 7}))
    with in_this_process():
        yield
    sys.modules.pop("own_rewards", None)


@pytest.fixture
def updates(monkeypatch):
    """The samples of each optimizer step."""
    seen, step = [], MegatronWorker.train_step
    monkeypatch.setattr(MegatronWorker, "train_step", lambda *call: seen.append(call[1]) or step(*call))
    return seen


def test_evaluation_sees_the_current_weights_and_leaves_training_as_it_was():
    options = [REWARD, HELD_OUT, "eval.samples_per_prompt=64"]
    lines, plain = train_here(*options, "eval.every=2", "steps=5"), train_here(REWARD, "steps=5", into="plain")
    scores = {line["step"]: line["eval/reward/mean"] for line in lines if "eval/reward/mean" in line}
    assert list(scores) == [0, 2, 4, 5]
    assert scores[5] > scores[0]
    assert [{k: v for k, v in line.items() if "eval" not in k} for line in untimed(lines[1:])] == untimed(plain)
    [alone] = train_here(*options, "model.path=out/model", "steps=0", into="alone")
    assert (alone["step"], alone["eval/reward/mean"], alone["eval/data/rows"]) == (0, scores[5], 1)
    assert not Path("alone/model").exists()


def test_the_best_checkpoint_is_kept_beside_the_last(capsys):
    options = ["reward.name=own_rewards:peaks_at_the_second_step", HELD_OUT, "eval.every=1", "steps=4"]
    train_here(*options, "checkpoint={every: 9, keep_last: 1, keep_best: true}")
    assert sorted(path.name for path in Path("out/checkpoints").iterdir()) == ["step-000002", "step-000004"]
    assert capsys.readouterr().out.count("no group has any reward variance") == 4


def test_held_out_prompts_that_are_trained_on_are_scored_apart():
    Path("held_out.jsonl").write_text('{"question": "say 7", "label": 7}\n{"question": "say 2", "label": 2}')
    line = train_here(HELD_OUT, "reward.name=own_rewards:the_label", "steps=1")[0]
    assert [line[f"eval/{part}{name}"] for part in ("", "seen/") for name in ("reward/mean", "data/rows")] == [
        7,
        1,
        2,
        1,
    ]
    assert "eval/reward/mean" not in train_here("eval.data.path=prompts.jsonl", REWARD, "steps=1")[0]
    with pytest.raises(InputError, match=r"all of eval\.data is in the training data"):
        train_here("eval.data.path=prompts.jsonl", REWARD, "checkpoint.keep_best=true")


@pytest.mark.parametrize(("label", "score"), [(8, 4), (-8, -8)])
def test_a_failed_grade_does_not_raise_an_evaluations_score(label, score):
    Path("held_out.jsonl").write_text("\n".join(json.dumps({"question": "say 7", "label": n}) for n in (label, 0)))
    [line] = train_here(HELD_OUT, "reward={name: 'own_rewards:fails_on_zero', max_failed_fraction: 0.5}", "steps=0")
    assert (line["eval/reward/mean"], line["eval/reward/errors"]) == (score, 1)


def test_each_evaluation_setting_keeps_a_best_checkpoint_of_its_own():
    options = ["reward.name=own_rewards:the_label", HELD_OUT, "eval.every=1"]
    options += ["checkpoint={keep_last: 1, keep_best: true}"]
    train_here(*options, "steps=2")
    Path("held_out.jsonl").write_text(json.dumps({"question": "say 9", "label": 9}))  # every score is now higher
    train_here(*options, "steps=4")
    assert [path.name[-1] for path in sorted(Path("out/checkpoints").iterdir())] == ["1", "3", "4"]


@pytest.mark.parametrize(("cap", "uniform"), [(0, 3), (1, None), (30, 0)])
def test_uniform_groups_give_way_to_new_prompts_up_to_the_cap(updates, cap, uniform):
    options = ["reward.name=own_rewards:varies_on_odd_rows", "rollout.prompts_per_step=5", "steps=1"]
    [line] = train_here(*options, "rollout.samples_per_prompt=2", f"rollout.max_resamples={cap}")
    rewards = [[sample.extra["reward"] for sample in updates[0] if sample.group == group] for group in range(5)]
    assert (line["reward/uniform_fraction"], line["reward/mean"]) == (0.6, 0.2)  # of the first draw
    assert rewards.count([0, 0]) + rewards.count([0, 1]) == 5
    if uniform is None:
        assert line["rollout/resampled_groups"] == 3
    else:
        assert rewards.count([0, 0]) == uniform
    [picks] = map(json.loads, Path("out/samples.jsonl").read_text().splitlines())
    assert (picks["best"]["reward"], picks["best"]["label"] % 2, picks["worst"]["reward"]) == (1, 1, 0)


def test_groups_whose_rewards_failed_are_left_out_of_every_update(updates):
    options = ["reward={name: 'own_rewards:fails_on_even_rows', max_failed_fraction: 0.7}", "advantage.name=rloo"]
    options += ["rollout.prompts_per_step=5", "rollout.samples_per_prompt=2", "updates_per_rollout=3", "steps=1"]
    [line] = train_here(*options)
    assert [[float(sample.advantages) for sample in update] for update in updates] == [[-1, 1], [-1, 1]]
    assert (line["reward/errors"], line["reward/mean"]) == (6, 0.5)


@pytest.fixture
def _off_after_two_updates(monkeypatch):
    generate = EmbeddedEngine.generate

    def off_after_two_updates(*call, **options):
        return [
            [replace(one, logprobs=[value - (one.weight_version > 1) for value in one.logprobs]) for one in group]
            for group in generate(*call, **options)
        ]

    monkeypatch.setattr(EmbeddedEngine, "generate", off_after_two_updates)


@pytest.mark.usefixtures("_off_after_two_updates")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_by_default_a_sampler_that_is_off_stops_the_run_and_rounding_does_not(dtype):
    with pytest.raises(InputError, match=r"from the trainer's on average, over rollout\.max_logprob_gap"):
        train_here(REWARD, f"model.dtype={dtype}", "steps=4")
    assert len(read_metrics(Path("out"))) == 3
    assert not Path("out/checkpoints").exists()
    assert len(train_here(REWARD, f"model.dtype={dtype}", "rollout.max_logprob_gap=null", "steps=4")) == 4


@pytest.mark.usefixtures("_off_after_two_updates")
def test_a_sampler_that_is_off_stops_the_run_before_that_update_is_saved():
    with pytest.raises(InputError, match=r"are 1 from the trainer's on average, over rollout\.max_logprob_gap=0\.001"):
        train_here(REWARD, "rollout.max_logprob_gap=1e-3", "checkpoint.every=1", "steps=4")
    first, _, third = read_metrics(Path("out"))
    assert first["logprob_gap/mean"] <= first["logprob_gap/p99"] <= first["logprob_gap/max"] < 1e-4
    assert third["logprob_gap/mean"] == pytest.approx(1, abs=1e-4)
    assert max(Path("out/checkpoints").iterdir()).name == "step-000002"


@all_drawn_ahead()
def test_a_stale_rollout_is_not_held_to_the_gap_limit():
    options = [REWARD, "rollout.max_staleness=1", "loss.corrections=[{name: importance_sampling}]"]
    stale = train_here(*options, "rollout.max_logprob_gap=1e-3")[-1]
    assert stale["logprob_gap/mean"] > 1e-3


class Spiky(LossBase):
    requires = ("advantages",)

    def forward(self, policy, batch):
        logprobs = policy.logprobs.detach()
        metrics = {name: Metric(logprobs, name) for name in ("max", "min", "sum", "mean", "sequence_mean")}
        return LossOutput(-batch["advantages"] * policy.logprobs, metrics)


def test_metrics_over_several_updates_are_those_of_one_update_on_the_whole_rollout():
    options = [REWARD, f"loss.name={__name__}:Spiky", "optimizer.lr=0", "rollout.prompts_per_step=5", "steps=1"]
    [one], [three] = (train_here(*options, f"updates_per_rollout={count}") for count in (1, 3))
    names = ["max", "min", "sum", "mean", "sequence_mean", "loss", "tokens/trained", "skipped_step", "lr"]
    assert [three[name] for name in names] == pytest.approx([one[name] for name in names], rel=1e-5, abs=1e-7)


class NotFinite(LossBase):
    uses_old_logprobs = False

    def __init__(self, calls):
        self.calls, self.made = calls, itertools.count(1)

    def forward(self, policy, batch):
        return LossOutput(-policy.logprobs * (math.nan if next(self.made) in self.calls else 1))


def test_three_skipped_steps_in_a_row_stop_the_run_and_the_weights_are_saved():
    options = [f"loss.name={__name__}:NotFinite", "reward.name=none", "steps=6"]
    assert [line["skipped_step"] for line in train_here(*options, "loss.calls=[1, 2, 4, 5]")] == [1, 1, 0, 1, 1, 0]
    with pytest.raises(InputError, match="not finite in 3 optimizer steps in a row"):
        train_here(*options, "loss.calls=[2, 3, 4]")
    assert ([path.name for path in Path("out/checkpoints").iterdir()], Path("out/model").exists()) == (
        ["step-000004"],
        False,
    )


def test_a_response_may_use_what_its_own_prompt_leaves_and_an_overlong_prompt_is_passed_over(updates, capsys):
    rows = [{"prompt": "say " * count, "answer": 1} for count in (1, 9, 40)]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = train_here(REWARD, "rollout.max_new_tokens=null", "packing.max_tokens=20", "steps=3")
    cut_off = [sample for update in updates for sample in update if not sample.extra["stopped"]]
    assert {(len(sample.prompt), len(sample.response)) for sample in cut_off} == {(4, 16), (12, 8)}
    assert lines[-1]["data/dropped"] == 1
    assert "prompts.jsonl, line 3" in capsys.readouterr().out


def test_an_overlong_demonstration_is_passed_over():
    rows = [{"prompt": "say 1", "response": "1 " * count} for count in (1, 40)]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = train_here("sft={steps: 2, batch_size: 2}", "steps=0", "packing.max_tokens=20")
    assert [(line["tokens/trained"], line["data/dropped"]) for line in lines][-1] == (4, 1)


@pytest.mark.parametrize(("option", "replays"), [("auto", True), ("false", False)])
def test_a_moe_replays_its_routes_by_default(updates, option, replays):
    save_tokenizer(save_model("moe", "moe"))
    train_here(REWARD, "model.path=moe", "steps=1", *[f"rollout.replay_routes={option}"] * (not replays))
    assert {sample.routed_experts is not None for sample in updates[0]} == {replays}


def matrices(folder, *parts):
    weights = load_file(Path(folder) / "model.safetensors")
    return sum(w.numel() for name, w in weights.items() if w.ndim == 2 and all(part in name for part in parts))


def test_mfu_counts_six_operations_a_weight_and_token():
    [line] = train_here("loss.name=sft", "log.peak_tflops=1e-3", "steps=1")
    seconds = line["tokens/computed"] / line["perf/computed_tokens_per_second"]
    products = matrices("model", "layers") * line["tokens/computed"]
    products += matrices("model", "embed_tokens") * line["tokens/trained"]
    assert line["perf/mfu"] == pytest.approx(6 * products / seconds / 1e9)
    assert seconds < line["time/train"] < line["time/step"] - line["time/generate"] - line["time/reward"]
    assert line["tokens/generated"] == 16 * line["response/mean_tokens"]


def test_only_the_chosen_experts_count_as_active(tiny):
    config = json.loads((Path(folder := tiny("moe")) / "config.json").read_text())
    idle = 1 - config["num_experts_per_tok"] / (config.get("num_experts") or config["num_local_experts"])
    unused = idle * matrices(folder, ".experts.") + matrices(folder, "mlp.gate.")  # MFU leaves the routers out
    assert read_family(str(folder)).active_parameters == matrices(folder, "layers") - unused


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["steps=0"], "nothing to do"),
        (["rollout.samples_per_prompt=1e9"], "less than or equal to 65536"),
        (["rollout.prompts_per_step=1e9"], "over the limit of 1,048,576 a step"),
        ([f"seed={10**30}"], "seed.*64 bits"),
        (["rollout.episode_timeout=5"], "no effect without a function"),
        ([HELD_OUT, "steps=0", "checkpoint.every=1"], "Evaluation alone reads no checkpoint"),
        (["checkpoint={every: 1, keep_best: true}"], "needs an eval section"),
        (["eval.data.pth=x"], "eval.data: Unknown key 'pth'"),
        ([HELD_OUT, "reward.name=none", "loss.name=sft"], "The eval section needs a reward"),
        (["rollout.max_resamples=1", "advantage.name=reinforce_pp"], "max_resamples needs"),
    ],
)
def test_options_that_could_not_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        train_here(*options)
