"""A run that is stopped in any way, and started again, is the run that was never stopped."""

import itertools
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import InputError, LossError, MegatronWorker, RolloutError, WorkerError, WorkerGroup
from megatron_rl.dispatch import dispatch_collect
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.checkpoints import Checkpoints
from megatron_rl.trainer.evaluation import Evaluation
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.learner import Learner
from tests.support.runs import in_this_process, make_run_folder, train_here, untimed

REWARD = "reward.name=tests.support.rewards:small_numbers"
KL = [REWARD, "loss.kl_coef=0.1", "optimizer.warmup_steps=4", "advantage={kl_coef: 0.1, kl_target: 1, kl_horizon: 32}"]
SAVING = "checkpoint.every=1"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    rows = [{"prompt": f"say {n}", "response": f"{n} {n}"} for n in range(5)]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with in_this_process():
        yield


@pytest.fixture
def prompts(monkeypatch):
    """The prompts that each RL step has trained on."""
    seen, learn = [], Learner.learn

    def record(self, samples, episodes):
        seen.append([sample.prompt.tolist() for sample in samples])
        return learn(self, samples, episodes)

    monkeypatch.setattr(Learner, "learn", record)
    return seen


def before_step(monkeypatch, calls, action):
    """Call `action(learner)` ahead of these calls of `learn`, which count from 1 over all runs."""
    learn, count = Learner.learn, iter(range(1, 100))

    def hooked(self, *batch):
        if next(count) in calls:
            action(self)
        return learn(self, *batch)

    monkeypatch.setattr(Learner, "learn", hooked)


def assert_same_model(one="out", other="whole"):
    ours, theirs = (load_file(f"{folder}/model/model.safetensors") for folder in (one, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not torch.equal(ours["model.norm.weight"], load_file("model/model.safetensors")["model.norm.weight"])


def saved_steps():
    return sorted(int(path.name[5:]) for path in Path("out/checkpoints").glob("step-*"))


def test_four_steps_equal_two_steps_a_restart_and_two_more(prompts):
    whole = train_here(*KL, "steps=4", into="whole")
    train_here(*KL, SAVING, "steps=2")
    lines = train_here(*KL, SAVING, "steps=4")
    assert untimed(lines) == untimed(whole)
    assert prompts[4:] == prompts[:4]
    assert_same_model()
    assert all(len({line[name] for line in lines}) == 4 for name in ("lr", "kl", "reward/kl_coef"))
    assert lines[2]["logprob_gap/max"] < 1e-4  # the sampler had the resumed weights
    assert saved_steps() == [3, 4]
    assert not Path("whole/checkpoints").exists()


def test_a_run_resumes_within_and_at_the_end_of_each_phase():
    options = [*KL, "sft.batch_size=2", "rollout.samples_per_prompt=4"]
    whole = train_here(*options, "sft.steps=2", "steps=2", into="whole")
    for supervised, steps in ((1, 0), (2, 0), (2, 1), (2, 2)):
        lines = train_here(*options, SAVING, f"sft.steps={supervised}", f"steps={steps}")
    assert untimed(lines) == untimed(whole)
    assert_same_model()
    for change in (["sft.steps=3", "steps=2"], ["sft.steps=2", "steps=1"]):
        with pytest.raises(InputError, match="has done 2 supervised and 2 RL steps"):
            train_here(*options, SAVING, *change)


def test_a_kl_term_is_not_added_to_a_run_that_kept_no_supervised_reference():
    train_here(REWARD, SAVING, "sft.steps=1", "steps=1")
    with pytest.raises(InputError, match="A KL term cannot be added now"):
        train_here(*KL, SAVING, "sft.steps=1")


def test_the_choice_of_ready_made_responses_resumes():
    options = ["loss.name=sft", "rollout={on_policy_fraction: 0.5, prompts_per_step: 6, max_new_tokens: 2}"]
    whole = train_here(*options, into="whole")
    train_here(*options, SAVING, "steps=1")
    assert untimed(train_here(*options, SAVING)) == untimed(whole)


def test_a_critic_resumes_with_what_is_left_of_its_warm_up(monkeypatch):
    def build(config):  # one process holds one worker
        return WorkerGroup(config) if config.model.head == "value" else MegatronWorker(config)

    monkeypatch.setattr("megatron_rl.trainer.learner.WorkerGroup", build)
    options = [REWARD, "advantage.name=gae", "critic={warmup_steps: 2, optimizer: {lr: 1e-2}}", "steps=3"]
    whole = train_here(*options, "checkpoint={every: 1, keep_last: 3}")
    for step in (2, 3):
        shutil.rmtree(f"out/checkpoints/step-00000{step}")
    assert untimed(train_here(*options, SAVING)) == untimed(whole)
    assert ["grad_norm" in line for line in whole] == [False, False, True]


def test_sigterm_saves_and_ends_the_run_and_no_prompt_is_skipped(monkeypatch, prompts):
    options = [REWARD, "steps=4"]
    train_here(*options, into="whole")
    handler = signal.getsignal(signal.SIGTERM)
    before_step(monkeypatch, {2}, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert len(train_here(*options, "checkpoint.every=9")) == 2
    assert (saved_steps(), Path("out/model").exists(), signal.getsignal(signal.SIGTERM)) == ([2], False, handler)
    lines = train_here(*options, "checkpoint.every=9")
    assert prompts[4:] == prompts[:4]
    assert [line["rollout/staleness"] for line in lines] == [0] * 4


class Mortal(MegatronWorker):
    def __init__(self, config):
        torch.set_num_threads(1)  # as in this process, since other threads add in another order
        super().__init__(config)

    @dispatch_collect("broadcast", "all")
    def pid(self):
        return os.getpid()


def test_a_run_finishes_though_a_rank_is_killed(monkeypatch, capsys):
    whole = train_here(*KL, "steps=4", into="whole")
    monkeypatch.setattr("megatron_rl.trainer.learner.WorkerGroup", lambda config: WorkerGroup(config, Mortal))
    before_step(monkeypatch, {4}, lambda learner: os.kill(learner.actor.pid()[0], signal.SIGKILL))
    lines = train_here(*KL, "steps=4", "checkpoint.every=2")
    output = capsys.readouterr().out
    assert all(part in output for part in ("rank 0: its process died", "restart 1 of 3", "Resuming from"))
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert [line["reward/mean"] for line in lines] == [line["reward/mean"] for line in whole]
    assert_same_model()


def test_restarts_are_bounded_and_only_for_workers_that_are_gone(monkeypatch, prompts):
    before_step(monkeypatch, {1, 2, 3}, lambda learner: learner.actor.shutdown())
    with pytest.raises(WorkerError, match="shut down"):
        train_here(*KL, "checkpoint={every: 1, max_restarts: 1}")
    assert len(prompts) == 2
    with pytest.raises(WorkerError, match="shut down"):
        train_here(*KL)
    assert len(prompts) == 3

    def fail(*_):
        raise WorkerError("rank 0: it would only happen again")

    monkeypatch.setattr(MegatronWorker, "train_step", fail)
    with pytest.raises(WorkerError, match="only happen again"):
        train_here(*KL, SAVING)
    assert len(prompts) == 4


@pytest.mark.parametrize("cut", [0, 1], ids=["changed", "truncated"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(cut):
    def damage(step):
        file = Path(f"out/checkpoints/step-00000{step}/actor/__0_0.distcp")
        file.write_bytes(bytes(file.stat().st_size - cut))

    whole = train_here(*KL, SAVING)
    damage(2)
    with pytest.warns(UserWarning, match="step-000002.* is damaged"):
        assert untimed(train_here(*KL, SAVING)) == untimed(whole)
    for step in (1, 2):
        damage(step)
    with pytest.raises(InputError, match="is damaged"):
        train_here(*KL, SAVING)


def test_a_saved_position_is_not_applied_to_other_data(prompts, capsys):
    train_here(REWARD, SAVING, "steps=1")
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text().replace("say", "say 9"))
    train_here(REWARD, SAVING, "steps=2", "optimizer.lr=1e-3")
    train_here(REWARD, "steps=1", into="fresh")
    output = capsys.readouterr().out
    assert "prompts.jsonl is not the data of that checkpoint" in output
    assert "Changed since that checkpoint: optimizer.lr, steps." in output
    assert prompts[0] != prompts[1] == prompts[2]


def test_with_no_checkpoint_section_an_earlier_run_is_moved_aside_and_not_resumed():
    first = train_here(REWARD, SAVING, "steps=1")
    assert untimed(train_here(REWARD, "steps=1")) == untimed(first)
    assert (saved_steps(), Path("out/earlier-1/checkpoints/step-000001").is_dir()) == ([], True)


def sigterm(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_with_no_checkpoint_section_sigterm_saves_and_is_no_success(monkeypatch):
    whole = train_here(*KL, "steps=3", into="whole")
    before_step(monkeypatch, {2}, lambda _: (sigterm(), sigterm()))  # as from a scheduler and from a launcher
    with pytest.raises(SystemExit, match="143"):
        train_here(*KL, "steps=3")
    assert saved_steps() == [2]
    assert untimed(train_here(*KL, "steps=3", "checkpoint={}")) == untimed(whole)


@pytest.mark.parametrize(("minutes", "saved"), [(1, []), (25, [2, 4]), (70, [1, 2, 3, 4])])
def test_every_run_saves_at_least_hourly(monkeypatch, minutes, saved):
    clock, found, save = [0], [], Checkpoints.save
    monkeypatch.setattr("megatron_rl.trainer.recovery.time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Checkpoints, "save", lambda *call, **options: found.append(call[1]) or save(*call, **options))
    before_step(monkeypatch, range(9), lambda _: clock.append(clock.pop() + 60 * minutes))
    train_here(REWARD, "steps=5")
    assert found == saved


def hang_until_the_second_sigterm():
    sigterm()
    time.sleep(0.6)
    sigterm()
    time.sleep(60)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "kind"),
    [
        (EmbeddedEngine, "generate", Mock(side_effect=RolloutError("no server answers")), RolloutError),
        (EmbeddedEngine, "generate", hang_until_the_second_sigterm, KeyboardInterrupt),
        (Grader, "grade", Mock(side_effect=InputError("the reward failed")), InputError),
        (MegatronWorker, "train_step", Mock(side_effect=LossError("the loss raised")), LossError),
    ],
)
def test_a_run_that_ends_in_its_third_step_saves_the_second_and_resumes_exactly(monkeypatch, owner, name, fault, kind):
    whole = train_here(*KL, "steps=3", into="whole")
    original, calls = getattr(owner, name), itertools.count(1)
    monkeypatch.setattr(owner, name, lambda *call, **more: fault() if next(calls) == 3 else original(*call, **more))
    with pytest.raises(kind):
        train_here(*KL, "steps=3")
    assert saved_steps() == [2]
    assert untimed(train_here(*KL, "steps=3", "checkpoint={}")) == untimed(whole)
    assert_same_model()


def test_a_step_that_fails_between_its_updates_is_saved_and_not_taken_again(monkeypatch, prompts):
    train_here(REWARD, "updates_per_rollout=2", "steps=3", into="whole")
    step, calls = MegatronWorker.train_step, itertools.count(1)
    monkeypatch.setattr(MegatronWorker, "train_step", lambda *call: 1 / 0 if next(calls) == 4 else step(*call))
    with pytest.raises(ZeroDivisionError):
        train_here(REWARD, "updates_per_rollout=2", "steps=3")
    assert saved_steps() == [2]
    lines = train_here(REWARD, "updates_per_rollout=2", "steps=3", "checkpoint={}")
    assert [(line.get("cut_short"), line.get("rollout/weight_version")) for line in lines] == [
        (None, 0),
        (1, None),
        (None, 3),
    ]
    assert prompts[3:] == prompts[:3]


def test_ctrl_c_lets_an_update_finish_and_saves_it(monkeypatch):
    whole = train_here(*KL, "steps=3", into="whole")
    before_step(monkeypatch, {2}, lambda _: os.kill(os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        train_here(*KL, "steps=3")
    assert (saved_steps(), signal.signal(signal.SIGINT, handler)) == ([2], signal.default_int_handler)
    assert untimed(train_here(*KL, "steps=3", "checkpoint={}")) == untimed(whole)


def test_a_last_evaluation_that_failed_is_run_on_resuming(monkeypatch):
    Path("held_out.jsonl").write_text('{"prompt": "say 9"}')
    options, run, calls = [REWARD, "eval.data.path=held_out.jsonl", "checkpoint={}"], Evaluation.run, itertools.count(1)
    whole = train_here(*options, into="whole")
    assert train_here(*options, into="whole") == whole
    monkeypatch.setattr(Evaluation, "run", lambda *call: 1 / 0 if next(calls) == 2 else run(*call))
    with pytest.raises(ZeroDivisionError):
        train_here(*options)
    last = train_here(*options)[-1]
    assert (last["step"], last["eval/reward/mean"]) == (2, whole[-1]["eval/reward/mean"])


def test_a_run_that_fails_leaves_no_rollout_running_in_torch(monkeypatch):
    def fail(learner):
        assert decoding.wait(30)
        raise ZeroDivisionError

    async def endless_after_the_first(engine, prompt, count, **options):
        if options["affinity"] > 1:
            options |= {"max_new_tokens": 10**6, "stop_token_ids": []}
            decoding.set()
        return await original(engine, prompt, count, **options)

    original, decoding, others = EmbeddedEngine._complete_group, threading.Event(), set(threading.enumerate())
    monkeypatch.setattr(EmbeddedEngine, "_complete_group", endless_after_the_first)
    before_step(monkeypatch, {1}, fail)
    with pytest.raises(ZeroDivisionError):
        train_here(REWARD, "rollout.max_staleness=1")
    assert not [thread for thread in set(threading.enumerate()) - others if "embedded" in thread.name]


def test_a_failed_export_is_saved_as_a_checkpoint(monkeypatch):
    monkeypatch.setattr(MegatronWorker, "save_hf", Mock(side_effect=InputError("it cannot be written")))
    with pytest.raises(InputError, match="cannot be written"):
        train_here(REWARD)
    assert saved_steps() == [2]


def test_the_save_after_an_error_removes_no_earlier_checkpoint(monkeypatch):
    before_step(monkeypatch, {4}, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_here(REWARD, "checkpoint={every: 2, keep_last: 1}", "steps=4")
    assert saved_steps() == [2, 3]


@pytest.mark.parametrize(("change", "kept"), [("optimizer.lr=1e-3", [2, 4]), ("log.peak_tflops=1", [4])])
def test_another_experiment_keeps_the_checkpoint_and_the_config_that_it_starts_from(change, kept):
    options = [REWARD, "checkpoint={every: 1, keep_last: 1}"]
    train_here(*options)
    before = Path("out/run.yaml").read_text()
    train_here(*options, "steps=4", change)
    assert (saved_steps(), Path("out/earlier-1/run.yaml").read_text()) == (kept, before)
