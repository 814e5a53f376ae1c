"""Asynchronous rollouts in the trainer. Events decide which episodes are slow, but timing decides what is sampled."""

import asyncio
import json
import os
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from megatron_rl import InputError, MegatronWorker, RolloutError, WorkerError, WorkerGroup
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.async_stream import AsyncStream
from megatron_rl.trainer.learner import Learner
from tests.support import reference, workers
from tests.support.runs import all_drawn_ahead, in_this_process, make_run_folder, read_metrics, train_here

pytestmark = pytest.mark.timeout(120)
REWARD = "reward={name: 'tests.support.rewards:small_numbers', timeout: null}"


def write_rows(count):
    rows = [{"prompt": f"say {n}", "response": f"{n} {n}", "n": n} for n in range(count)]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`run(tool, ...)` trains on two groups of two episodes a step, which await `tool(group)` between their turns.

    A group is known by its place in `run.started`, which lists the rows. `run.steps` has each step's samples.
    """
    monkeypatch.chdir(make_run_folder(tmp_path))
    write_rows(24)
    learn = Learner.learn

    def record(learner, samples, episodes):
        start.before_step(learner, samples)
        start.steps.append(samples)
        return learn(learner, samples, episodes)

    def start(tool, *options):
        episodes = Counter()

        async def rollout(episode, task):
            if (reward := episodes[row := task.row["n"]] % 2) == 0:
                start.started.append(row)
            episodes[row] += 1
            group = len(start.started) - 1
            await episode.generate(max_new_tokens=2, stop_token_ids=[])
            given = await tool(group)
            await episode.generate(max_new_tokens=2, stop_token_ids=[])
            versions = [version for turn in episode.turns for version in turn.token_versions]
            return episode.sample(reward=reward if given is None else given, row=row, versions=versions)

        monkeypatch.setattr(sys.modules[__name__], "rollout", rollout, raising=False)
        section = f"rollout={{function: '{__name__}:rollout', prompts_per_step: 2, samples_per_prompt: 2}}"
        return train_here(section, "rollout.max_new_tokens=4", "rollout.max_staleness=2", "reward.name=none", *options)

    start.started, start.steps, start.before_step = [], [], lambda learner, samples: None
    start.rows = lambda: [sample.extra["row"] for samples in start.steps for sample in samples[::2]]
    monkeypatch.setattr(Learner, "learn", record)
    with in_this_process():
        yield start


async def quick(group):
    pass


def column(lines, name):
    return [line[name] for line in lines]


@pytest.mark.parametrize("updates", [1, 2])
def test_a_slow_group_carries_over_until_it_is_due_and_is_then_waited_for(run, monkeypatch, updates):
    def try_to_take(stream):
        taken = original(stream)
        if taken is None and len(run.steps) == 2 and len(stream._running) == 1:
            waited_for.set()  # everything else is ready, and still the third step does not go on
        return taken

    async def tool(group):
        await until(lambda: group or waited_for.is_set())

    original, waited_for = AsyncStream._try_to_take, threading.Event()
    monkeypatch.setattr(AsyncStream, "_try_to_take", try_to_take)
    lines = run(tool, "steps=6", f"updates_per_rollout={updates}")
    assert run.rows().index(run.started[0]) == 4
    assert sorted(run.rows()) == sorted(set(run.started))
    assert len(run.started) == 12
    assert run.steps[2][0].extra["versions"].tolist() == [0, 0, 2 * updates, 2 * updates]
    oldest = [min(int(sample.extra["versions"].min()) for sample in samples) for samples in run.steps]
    assert column(lines, "rollout/weight_version") == oldest
    assert max(column(lines, "rollout/staleness")) == 2 * updates
    carried = [line["rollout/ready_groups"] + line["rollout/running_groups"] for line in lines]
    assert (carried[0], max(carried), carried[-1]) == (4, 4, 0)


def test_a_skipped_step_uses_up_its_groups_and_ages_no_sample(run):
    lines = run(quick, "steps=4", "loss.name=tests.trainer.test_monitoring:NotFinite", "loss.calls=[1, 3]")
    assert column(lines, "skipped_step") == [1, 0, 1, 0]
    oldest = [min(int(sample.extra["versions"].min()) for sample in samples) for samples in run.steps]
    assert [version - one for version, one in zip([0, 0, 1, 1], oldest, strict=True)] == column(
        lines, "rollout/staleness"
    )
    assert sorted(run.rows()) == sorted(set(run.started))


@all_drawn_ahead()
def test_a_stale_step_has_the_gradient_of_decoupled_ppo(run, monkeypatch, capsys):
    def train_step(worker, samples, loss):
        if len(run.steps) == 3 and not seen:
            worker.save_hf("before")
            seen.append((samples, loss))
        return original(worker, samples, loss)

    def objective(distribution, sample):
        logprobs = reference.chosen(distribution, sample)
        weights.append((logprobs.detach() - sample.rollout_logprobs).exp())
        return -weights[-1].clamp(max=2) * sample.advantages * logprobs

    original, seen, weights = MegatronWorker.train_step, [], []
    monkeypatch.setattr(MegatronWorker, "train_step", train_step)
    run(quick, "steps=3", "optimizer.lr=5e-3")  # a higher rate leaves weights that magnify fp32's rounding
    [(samples, loss)] = seen
    _, gradient = workers.train_once(workers.config("before"), samples, loss)
    reference.assert_close(gradient, reference.gradient("before", samples, objective, fp64=True)[1])
    assert max(float((one - 1).abs().max()) for one in weights) > 0.1
    assert "GRPOLoss gets ImportanceSampling(level='token', mode='truncate'" in capsys.readouterr().out


@pytest.mark.parametrize("then", [0, 1, 4])
def test_a_resumed_run_trains_every_prompt_once_at_any_staleness(run, then):
    async def tool(group):
        try:
            await until(lambda: group != 1)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(group)

    cleaned, options = [], ["checkpoint={}", "steps=12"]
    run.before_step = lambda *_: len(run.steps) == 1 and os.kill(os.getpid(), signal.SIGTERM)
    assert len(run(tool, *options)) == 2
    slow = run.started[1]
    assert cleaned.count(1) == 2
    assert slow not in run.rows()
    run(quick, *options, f"rollout.max_staleness={then}", "steps=3")  # which leaves some of them for later still
    run(quick, *options, f"rollout.max_staleness={then}")
    assert sorted(run.rows()) == list(range(24))
    assert slow in run.rows()[4:6]


def test_workers_that_are_rebuilt_go_on_with_the_prompts_that_were_in_flight(run):
    def die_once(learner, samples):
        if len(run.steps) == 2 and not deaths:
            deaths.append(learner.actor.shutdown())
            raise WorkerError("rank 0: its process died")

    async def tool(group):
        loops.add(asyncio.get_running_loop())

    deaths, loops, run.before_step = [], set(), die_once
    assert column(run(tool, "checkpoint.every=1", "steps=5"), "step") == [1, 2, 3, 4, 5]
    assert sorted(run.rows()) == sorted(set(run.started))
    assert len(run.rows()) == 10
    assert (len(deaths), len(loops)) == (1, 1)


def test_prompts_that_were_in_flight_are_not_looked_for_in_other_data(run):
    run.before_step = lambda *_: not run.steps and os.kill(os.getpid(), signal.SIGTERM)
    run(quick, "checkpoint={}", "steps=4")
    write_rows(6)
    run(quick, "checkpoint={}", "steps=4")
    assert sorted(run.rows()[2:]) == list(range(6))


def test_uniform_groups_are_replaced_in_the_background_and_counted(run):
    async def tool(group):
        return 0.0 if group < 3 else None

    lines = run(tool, "steps=3", "rollout.max_resamples=2")
    assert sorted(run.rows()) == sorted(run.started[3:])
    assert sum(line.get("rollout/resampled_groups", 0) for line in lines) == 3
    assert sum(column(lines, "reward/uniform_fraction")) == 1.5  # of the first draws
    assert sum(column(lines, "tokens/generated")) == 9 * 2 * 4


def test_an_error_of_a_group_that_no_step_needs_yet_ends_the_run(run):
    async def tool(group):
        await until(lambda: group == 5)
        raise RolloutError("no server answers")

    with pytest.raises(RolloutError, match="no server answers"):
        run(tool, "steps=9")


def test_failures_that_arrive_together_share_the_limit_of_the_steps_that_ran_together(run):
    async def tool(group):
        return 1 / 0 if group == 0 else None

    assert sum(column(run(tool, "steps=3", "reward.max_failed_fraction=0.2"), "reward/errors")) == 2
    run.started.clear()
    with pytest.raises(InputError, match=r"over reward\.max_failed_fraction=0\.1\b"):
        run(tool, "steps=3", "reward.max_failed_fraction=0.1")


def test_fresh_samples_among_stale_ones_are_held_to_the_gap_limit(run, monkeypatch):
    async def tool(group):
        await until(lambda: group < 4)

    async def wrong_after_an_update(engine, *prompt, **options):
        await until(lambda: options["affinity"] < 3 or engine._version)  # so step 2 takes an old group and a fresh one
        turn = await complete(engine, *prompt, **options)
        turn.logprobs[:] = [logprob - turn.weight_version for logprob in turn.logprobs]
        return turn

    complete = EmbeddedEngine.complete
    monkeypatch.setattr(EmbeddedEngine, "complete", wrong_after_an_update)
    with pytest.raises(InputError, match="are 1 from the trainer's on average"):
        run(tool, "steps=9", "rollout.max_staleness=3")
    assert column(read_metrics(Path("out")), "rollout/staleness") == [0, 1]


def test_a_supervised_phase_ready_made_responses_and_evaluations_go_with_a_stream(run):
    options = [
        "loss.name=sft",
        "rollout.on_policy_fraction=0.5",
        "rollout.prompts_per_step=8",
        "rollout.max_staleness=3",
    ]
    options += [REWARD, "sft={steps: 1, batch_size: 2}", "steps=4", "eval={data: {path: prompts.jsonl}, every: 1}"]
    lines = train_here(*options)
    assert column(lines, "phase") == ["eval", "sft", "rl", "rl", "rl", "rl"]
    assert lines[2]["response/ready_made_fraction"] < 1
    assert lines[2]["logprob_gap/max"] < 1e-4
    assert all(len({sample.group for sample in samples}) == 8 for samples in run.steps)
    alone = train_here(REWARD, "steps=0", "model.path=out/model", "eval.data.path=prompts.jsonl", into="alone")
    assert lines[-1]["eval/seen/reward/mean"] == alone[0]["eval/reward/mean"]


@pytest.mark.slow
@pytest.mark.large
def test_steps_that_only_warm_a_critic_up_count_as_steps_and_leave_the_samples_fresh(run, monkeypatch):
    def build(config):  # one process holds one worker
        return WorkerGroup(config) if config.model.head == "value" else MegatronWorker(config)

    monkeypatch.setattr("megatron_rl.trainer.learner.WorkerGroup", build)
    lines = run(quick, "advantage.name=gae", "critic.warmup_steps=2", "steps=5")
    assert column(lines, "rollout/staleness")[:3] == [0, 0, 0]
    assert max(column(lines, "logprob_gap/max")[:3]) < 1e-4
    assert ["is_weight" in line for line in lines] == [False, False, True, True, True]
    assert sorted(run.rows()) == sorted(run.started)
