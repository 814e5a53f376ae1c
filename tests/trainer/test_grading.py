"""What a reward sees of an attempt, what is logged and saved of it, and how a step's failures are limited."""

import asyncio
import itertools
import json
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron_rl import InputError, MegatronWorker, Sample
from megatron_rl.rollout import Completion, Episode
from megatron_rl.trainer import Turn
from megatron_rl.trainer.batch import means
from megatron_rl.trainer.config_file import read_config
from megatron_rl.trainer.data import Row
from megatron_rl.trainer.grading import Grading
from megatron_rl.trainer.scores import MAX_NAMES
from tests.support.runs import RUN, in_this_process, make_run_folder, save_tokenizer, train_here

pytestmark = pytest.mark.timeout(120)
START = Sample(prompt=[0, 2, 5], response=[], group=0)
JUDGE = """\
import asyncio, sys

everyone = asyncio.Barrier(3)

async def judge(attempt):
    await everyone.wait()
    number = attempt.extra["number"]
    if number == 1:
        return {"score": 1}
    seen = " ".join(turn.role for turn in attempt.conversation)
    return {"reward": number, "style": -number, "seen": seen, "torch": "torch" in sys.modules}
"""


@pytest.fixture
def grading(tmp_path, monkeypatch):
    """Make one whose reward is the given function, in the driver."""
    (tmp_path / "run.yaml").write_text(RUN)
    tokenizer, data = save_tokenizer(tmp_path), SimpleNamespace(reads_labels=True, label_key=None)

    def make(function, *options):
        monkeypatch.setattr(sys.modules[__name__], "reward", function, raising=False)
        section = f"reward={{name: '{__name__}:reward', timeout: null, max_failed_fraction: 0.5}}"
        return Grading(read_config(tmp_path / "run.yaml", [section, *options]), data, tokenizer, cleanup)

    with ExitStack() as cleanup:
        yield make


def respond(grading, *extras, label=None, taken=None, samples=None):
    """An attempt with a sample for each extra. Without any, its episode has failed."""
    samples = samples or [START.replace(response=[7, 1], extra=extra) for extra in extras]
    episode = taken and SimpleNamespace(turns=taken, has_overflowed=False)
    row = Row(f"rows, line {label}", "say", None, label, None, {})
    return grading.response(row, START, samples or ("timeout", "took too long."), episode, {1})


def test_a_rows_teacher_prompt_replaces_only_one_prompt_of_a_served_episode(grading):
    graded, row = grading(lambda attempt: 1), Row("rows", "say", None, None, None, {})
    episode = Episode(None, [], max_new_tokens=9)
    tree, turn = episode._served.tree, Completion(tokens=[7, 1], logprobs=[0, 0], stop_reason="stop", weight_version=0)
    for prompt in ([0, 2], [0, 3]):
        episode._served.turns.append(tree.add(tree.branch(None, prompt), turn).completion)
    (main, helper), start = episode.samples(), START.replace(teacher_prompt=[4])
    assert "2 different prompts" in graded.response(row, start, [main, helper], episode, {1}).failure[1]
    response = graded.response(row, start, [main, helper.replace(teacher_prompt=helper.prompt)], episode, {1})
    assert [sample.teacher_prompt.tolist() for sample in response.samples] == [[4], [0, 3]]


def test_the_episodes_that_dropped_an_error_are_counted(grading):
    graded = grading(lambda attempt: 1)
    responses = [respond(graded, {"dropped_error": "KeyError"}), *(respond(graded, {}) for _ in range(3))]
    assert means(responses)["response/dropped_error_fraction"] == 0.25


def test_a_reward_sees_each_turn_once_in_order_with_what_the_model_read(grading):
    main = START.replace(response=[7, 1, 2, 16, 8, 1], loss_mask=[1, 1, 0, 0, 1, 1], extra={"calls": 1})
    helper = Sample(prompt=[0, 3], response=[9, 1], extra={"calls": 2, "log": {"ids": torch.arange(2)}})
    retry = START.replace(response=[7, 1, 2, 17, 10, 1], loss_mask=[0, 0, 0, 0, 1, 1])
    turns = [[7, 1], [9, 1], [9, 1], [8, 1], [10, 1]]
    taken = [Completion(tokens=tokens, logprobs=[], stop_reason="stop", weight_version=0) for tokens in turns]
    seen = []
    graded = grading(lambda attempt: seen.append(attempt) or 1)
    samples = [helper, helper.replace(), START.replace(response=[7, 1]), main, retry]
    graded.grade([respond(graded, taken=taken, samples=samples), respond(graded, {})])
    assert [(turn.thread, turn.role, turn.text) for turn in seen[0].conversation] == [
        (0, "prompt", "<s> user say"),
        (0, "model", "1"),
        (1, "prompt", "<s> system"),
        (1, "model", "3"),
        (2, "prompt", "<s> system"),
        (2, "model", "3"),
        (0, "observation", "user 10"),
        (0, "model", "2"),
        (3, "prompt", "<s> user say 1 </s> user 11"),
        (3, "model", "4"),
    ]
    assert seen[0].turns == ("1", "3", "3", "2", "4")
    assert seen[0].extra == {"calls": pytest.approx(5 / 3), "log": {"ids": [0, 1]}}
    assert (seen[1].conversation, seen[1].turns) == ((Turn("prompt", "<s> user say"), Turn("model", "1")), ())


def test_components_and_extras_are_means_over_the_attempts_that_have_them(grading):
    results = [
        {"reward": 1, "mean": True, "rare": 4, "calls": 3, "why": "good"},
        {"reward": 0, "mean": False, "rare": float("nan"), "stopped": True},
        {"reward": 9, "calls": 8},
        {"reward": 9, "sft_weight": 1},
    ]
    graded = grading(lambda attempt: results[attempt.label])
    responses = [respond(graded, {"calls": 2}, {"calls": 4}, {"mask": torch.ones(2)}, label=0)]
    responses += [respond(graded, {"calls": 1}, label=label) for label in (1, 2, 3)]
    responses += [respond(graded, {"reward": {"reward": 2, "mean": 1}}), respond(graded, {"reward": {"score": 1}})]
    failures, [warning] = graded.grade(responses)
    assert (failures["reward/errors"], failures["reward/not_numbers"]) == (2, 1)
    assert "line 2: it gave 'calls' another value" in warning
    found = {name: value for name, value in means(responses).items() if name.startswith("reward/")}
    expected = {"mean": 1, "uniform_fraction": 0, "extra/mean": 2 / 3, "extra/rare": 4, "extra/calls": 2}
    assert found == pytest.approx({f"reward/{name}": value for name, value in expected.items()})
    assert [(one.extra["calls"], one.extra["rare"]) for one in responses[0].samples] == [(2, 4), (4, 4), (3, 4)]
    assert responses[4].samples[0].extra == {"reward": 2, "mean": 1, "stopped": True, "sft_weight": 0}


def test_a_run_logs_a_bounded_number_of_names_and_says_so_once(grading):
    graded = grading(lambda attempt: {"reward": 0, f"row {attempt.label}": 1})
    steps = [[respond(graded, {}, label=first + n) for n in range(MAX_NAMES)] for first in (0, 1, 2)]
    assert [len(graded.grade(step)[1]) for step in steps] == [0, 1, 0]
    assert len({name for step in steps for name in means(step) if "extra" in name}) == MAX_NAMES
    assert steps[2][-1].samples[0].extra[f"row {MAX_NAMES + 1}"] == 1


def test_failed_rewards_and_episodes_share_a_limit_that_stops_a_step_early(grading):
    calls = []
    graded = grading(lambda attempt: calls.append(attempt) or attempt.label)
    responses = [
        respond(graded, {"reward": 0.5}),
        respond(graded, label=7),
        *(respond(graded, {}, label=n) for n in (2, None)),
    ]
    failures, [warning] = graded.grade(responses)
    assert [(one.reward, len(one.samples)) for one in responses] == [(0.5, 1), (None, 0), (2, 1), (None, 0)]
    assert failures == {"reward/errors": 0, "reward/timeouts": 1, "reward/not_numbers": 1}
    assert "or the rollout function failed on 2 of 4" in warning
    assert graded.account(responses[1:], earlier=[1])[0] == failures
    with pytest.raises(InputError, match="failed on 2 of 3 attempts and on 2 in the 1 steps before"):
        graded.account(responses[1:], earlier=[2])
    calls.clear()
    with pytest.raises(InputError, match=r"failed on 3 of 5 attempts so far.* line 7: it took too long"):
        graded.grade([respond(graded, label=7), *(respond(graded, {}) for _ in range(4))])
    assert len(calls) == 2


def test_grading_a_group_leaves_the_loop_free_can_be_cancelled_and_raises_for_no_failure(grading):
    def reward(attempt):
        entered.set()
        assert released.wait(60)
        labels.append(attempt.label)
        return 1 / attempt.label

    async def main():
        dropped = asyncio.create_task(graded.grade_group([respond(graded, {}, label=n) for n in (4, 5)]))
        await asyncio.to_thread(entered.wait, 60)
        dropped.cancel()
        await asyncio.wait([dropped])
        released.set()
        await asyncio.gather(*(graded.grade_group([response]) for response in responses))

    entered, released, labels, graded = threading.Event(), threading.Event(), [], grading(reward)
    responses = [respond(graded, {}, label=n) for n in (0, 2)]
    asyncio.run(main())
    assert [(one.reward, one.reward_failed) for one in responses] == [(None, True), (0.5, False)]
    assert sorted(labels) == [0, 2, 4]


def test_a_run_trains_on_an_async_judges_components_and_saves_every_attempt(tmp_path, monkeypatch):
    async def rollout(episode, task):
        number = next(numbers) % 4
        await episode.generate(max_new_tokens=2, stop_token_ids=[])
        first = episode.sample(number=number)
        episode.observe([2, 5])
        if number == 0:
            raise OSError("http://me:made-up@tool is down")
        await episode.generate(max_new_tokens=2, stop_token_ids=[])
        return [first] * (number == 3) + [episode.sample(number=number)]

    monkeypatch.chdir(make_run_folder(tmp_path))
    Path("judge.py").write_text(JUDGE)
    Path("held_out.jsonl").write_text('{"prompt": "say 9", "answer": 9}\n')
    numbers, updates, step = itertools.count(), [], MegatronWorker.train_step
    monkeypatch.setattr(MegatronWorker, "train_step", lambda *call: updates.append(call[1]) or step(*call))
    monkeypatch.setattr(sys.modules[__name__], "rollout", rollout, raising=False)
    with in_this_process():
        *_, line = train_here(
            f"rollout={{function: '{__name__}:rollout', prompts_per_step: 1, samples_per_prompt: 4}}",
            "rollout.max_new_tokens=9",
            "reward={name: 'judge:judge', max_failed_fraction: 0.5, timeout: 60}",
            "eval={sets: {nine: {data: {path: held_out.jsonl}}}, samples_per_prompt: 4}",
            "log.transcripts=true",
        )
    for prefix in ("", "eval/nine/"):
        logged = [line[f"{prefix}reward/extra/{name}"] for name in ("style", "number", "torch")]
        assert logged == [-2.5, 2.5, 0]
    assert [sample.extra["style"] for sample in updates[0]] == [-2, -3, -3]

    saved = {
        path.stem: list(map(json.loads, path.read_text().splitlines())) for path in Path("out/transcripts").iterdir()
    }
    assert sorted(saved) == ["step-000000-eval-nine", "step-000001", "step-000002", "step-000002-eval-nine"]
    crashed, ungraded, *others = attempts = saved["step-000002"]
    assert [(one["version"], one["step"], one["weight_version"]) for one in attempts] == [(1, 2, 1)] * 4
    assert [(one["reward"], one["trained"]) for one in attempts] == [(None, False), (None, False), (2, True), (3, True)]
    assert (crashed["failure"]["source"], len(crashed["conversation"])) == ("episode", 2)
    assert "made-up" not in crashed["failure"]["message"]
    assert (ungraded["failure"]["source"], len(ungraded["conversation"])) == ("reward", 4)
    for one in others:
        assert one["extra"]["seen"] == "prompt model observation model"
        read = [turn["text"] for turn in one["conversation"] if turn["role"] != "model"]
        assert read == [f"<s> user {one['row']['prompt']} assistant", "user say"]
    assert {(one["phase"], one["set"], one["trained"]) for one in saved["step-000002-eval-nine"]} == {
        ("eval", "nine", False)
    }
