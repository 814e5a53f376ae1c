"""A run in True On-Policy mode has no gap on fresh rollouts, and stops with its work saved if it finds one."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.checkpoints import Checkpoints
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.mismatch import gap_fault, is_fresh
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

ROOT = Path(__file__).parents[2]
EXACT = ["true_on_policy=true", "model.dtype=bfloat16", "temperature=0.7"]
EXACT += ["reward.name=tests.support.rewards:small_numbers"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    with in_this_process():
        yield


def gaps(lines):
    return [line.get("logprob_gap/max") for line in lines]


def test_a_gap_of_one_bit_stops_the_run_before_any_update_and_the_run_resumes_as_if_unbroken(monkeypatch):
    whole, generate = train_here(*EXACT, "steps=3", into="whole"), EmbeddedEngine.generate
    assert gaps(whole) == [0.0] * 3
    assert all(line["grad_norm"] for line in whole)

    def one_bit_off_after_two_updates(*call, **options):
        groups = generate(*call, **options)
        if (one := groups[0][0]).weight_version == 2:
            nearest = float(np.nextafter(np.float32(one.logprobs[0]), np.float32(0)))
            groups[0][0] = replace(one, logprobs=[nearest, *one.logprobs[1:]])
        return groups

    with monkeypatch.context() as broken:
        broken.setattr(EmbeddedEngine, "generate", one_bit_off_after_two_updates)
        with pytest.raises(InputError, match=r"differ from the trainer's by up to .*e-0\d\. Nothing was trained"):
            train_here(*EXACT, "steps=3")
    assert Checkpoints("out/checkpoints").latest().step == 2
    assert untimed(train_here(*EXACT, "steps=3", "checkpoint={}")) == untimed(whole)


async def without_a_version(episode, task):
    await episode.generate()
    return episode.sample().replace(weight_version=None)


@pytest.mark.parametrize("function", ["null", f"{__name__}:without_a_version"])
@all_drawn_ahead()
def test_only_the_fresh_one_of_rollouts_that_are_drawn_ahead_must_be_equal(function):
    options = ["rollout.max_staleness=1", "loss.corrections=[{name: importance_sampling}]"]
    fresh, stale = gaps(train_here(*EXACT, *options, f"rollout.function={function}"))
    assert fresh == 0 < stale


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["updates_per_rollout=2"],
        ["rollout.function=examples.calculator:rollout", "rollout.max_new_tokens=18", "rollout.samples_per_prompt=3"],
        ["loss.name=sft", "rollout.on_policy_fraction=0.5", "rollout.prompts_per_step=6", "reward.name=none"],
    ],
    ids=["mini-batches", "episodes", "ready-made"],
)
def test_other_kinds_of_step_have_no_gap(monkeypatch, options):
    monkeypatch.syspath_prepend(ROOT)
    rows = [{"prompt": f"say {n}", "response": f"{n} {n}"} for n in range(5)]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert gaps(train_here(*EXACT, *options)) == [0.0, 0.0]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "mismatch"), [("megatron", 0), ("fsdp", None)])
def test_a_moe_has_no_gap_and_replays_its_routes_only_on_megatron(backend, mismatch):
    save_tokenizer(save_model("moe", "moe"))
    lines = train_here(*EXACT, "model.path=moe", f"backend={backend}", "packing.max_tokens=64")
    assert [(line["logprob_gap/max"], line.get("routing/mismatch")) for line in lines] == [(0, mismatch)] * 2


@pytest.mark.parametrize(("version", "wanted"), [(5, True), (4, False), (2, False), (None, True)])
def test_equality_is_demanded_of_samples_that_the_current_weights_drew(version, wanted):
    ready_made = Sample(prompt=[3], response=[4])
    assert is_fresh(ready_made.replace(rollout_logprobs=[-1.0], weight_version=version), 5) == wanted
    assert not is_fresh(ready_made, 5)


def test_an_older_sample_in_a_rollout_is_not_compared_and_the_fresh_ones_still_are(monkeypatch):
    generate = EmbeddedEngine.generate

    def one_old_and_one_wrong(*call, **options):
        groups = generate(*call, **options)
        if groups[0][0].weight_version == 1:
            for at, (version, gap) in enumerate([(0, 2), (1, 0.5)]):
                one = groups[0][at]
                groups[0][at] = replace(one, weight_version=version, logprobs=[value - gap for value in one.logprobs])
        return groups

    monkeypatch.setattr(EmbeddedEngine, "generate", one_old_and_one_wrong)
    with pytest.raises(InputError, match=r"by up to 0\.5\. Nothing was trained"):
        train_here(*EXACT)


def test_a_gap_that_only_the_training_pass_has_stops_the_run_without_saving_that_update(monkeypatch):
    step = MegatronWorker.train_step
    monkeypatch.setattr(MegatronWorker, "train_step", lambda *call: step(*call) | {"logprob_gap/max": 1e-7})
    with pytest.raises(InputError, match=r"by up to 1e-07\. This step's update was not saved"):
        train_here(*EXACT)
    assert (len(read_metrics(Path("out"))), Path("out/checkpoints").exists()) == (1, False)
    assert gap_fault(read_config(Path("run.yaml"), EXACT), [], {"logprob_gap/max": float("nan")}, "bfloat16")


def test_a_critic_and_a_teacher_group_do_without_the_mode():
    config = read_config(Path("run.yaml"), EXACT)
    assert config.worker_config().true_on_policy
    assert not config.worker_config(path="teacher", parallel=config.parallel).true_on_policy


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("rollout.max_logprob_gap=0.1", "max_logprob_gap has no effect with true_on_policy"),
        ("rollout.sglang.flags={speculative-algorithm: EAGLE}", "not proven with SGLang's flag speculative_algorithm"),
    ],
)
def test_an_option_against_the_mode_is_refused_before_anything_starts(option, message):
    with pytest.raises(InputError, match=message):
        train_here(*EXACT, option)
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_checkpoint_resumes_with_the_mode_changed_but_not_from_another_backend():
    train_here(*EXACT, "true_on_policy=false", "checkpoint={}", "steps=1")
    assert gaps(train_here(*EXACT, "checkpoint={}"))[1] == 0
    assert Path("out/checkpoints/step-000001/KEEP").exists()

    record = json.loads((file := Path("out/checkpoints/step-000002/trainer.json")).read_text())
    record["state"]["config"]["backend"] = "fsdp"
    file.write_text(json.dumps(record))
    with pytest.raises(InputError, match="step-000002 was saved with backend=fsdp, and resumes only on that backend"):
        train_here(*EXACT, "checkpoint={}", "steps=3")
    assert len(read_metrics(Path("out"))) == 2
