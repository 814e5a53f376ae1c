"""Real runs: what they say that they are doing, where their time goes, and the profile of a step."""

import json
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from megatron_rl import InputError, MegatronWorker, progress
from megatron_rl.report.page import write_report
from megatron_rl.report.phases import phase_seconds
from megatron_rl.report.run import read_run
from megatron_rl.rollout import EmbeddedEngine
from megatron_rl.trainer.grading import Grading
from tests.support.progress import last_lines
from tests.support.runs import in_this_process, make_run_folder, train_here, untimed

REWARD = ["reward.name=tests.support.rewards:small_numbers", "reward.timeout=null"]
HOUR = 3600
SECOND_WAITS = """\
import asyncio, itertools
from megatron_rl import progress

numbers = itertools.count()

async def play(episode, task):
    number = next(numbers)
    await episode.generate()
    while progress.details() != f"{number} of 2 episodes":
        await asyncio.sleep(0.01)
    return episode.sample(reward=number)
"""


@pytest.fixture(autouse=True)
def _in_a_run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_run_folder(tmp_path))
    Path("held_out.jsonl").write_text('{"prompt": "say 9", "answer": 9}\n')
    with in_this_process():
        yield


@pytest.fixture
def takes(monkeypatch):
    """Have a method take some hours by every clock that the trainer reads, beside which real time is nothing."""
    skipped = [0]

    def lengthen(owner, name, hours):
        def method(*args, **kwargs):
            skipped[0] += hours * HOUR
            return real(*args, **kwargs)

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, method)

    class Clock:
        monotonic = perf_counter = staticmethod(lambda: time.monotonic() + skipped[0])

    for module in ("log", "learner", "sampler", "async_stream", "evaluation", "recovery"):
        monkeypatch.setattr(f"megatron_rl.trainer.{module}.time", Clock)
    monkeypatch.setattr(progress, "time", Clock)
    lengthen(MegatronWorker, "update_weights", 1)
    lengthen(MegatronWorker, "optimizer_step", 2)
    return lengthen


def hours_of_last_step():
    step = read_run(Path("out")).steps[-1]
    assert sum(phase_seconds(step).values()) == pytest.approx(step.metrics["time/step"])
    return {name: hours for name, seconds in phase_seconds(step).items() if (hours := round(seconds / HOUR))}


def test_every_hour_of_a_step_is_in_its_own_phase(takes):
    takes(EmbeddedEngine, "generate", 4)
    takes(Grading, "grade", 8)
    takes(MegatronWorker, "compute_values", 16)
    takes(MegatronWorker, "save_checkpoint", 32)  # of the actor and of the critic
    takes(MegatronWorker, "stop_profile", 128)
    critic = ["advantage.name=gae", "critic={}"]
    train_here(*REWARD, *critic, "eval.data.path=held_out.jsonl", "checkpoint.every=1", "log.profile_step=2")
    assert hours_of_last_step() == {
        **{"Weight update": 1, "Generation": 4, "Rewards": 8, "Scoring": 16, "Critic": 2, "Training": 2},
        **{"Evaluation": 1 + 4 + 8, "Saving": 2 * 32, "Profile": 128},
    }
    assert write_report(Path("out"), Path("report.html")) == []


def test_an_update_that_an_evaluation_made_is_not_counted_again(takes):
    train_here(*REWARD, "eval.data.path=held_out.jsonl", "steps=1")
    assert hours_of_last_step() == {"Training": 2, "Evaluation": 1}


def test_generation_that_overlaps_is_not_counted_twice(takes):
    train_here(*REWARD, "rollout.max_staleness=1", "steps=3")
    assert hours_of_last_step() == {"Weight update": 1, "Training": 2}


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (["sft={steps: 1, batch_size: 2}", "loss.name=gkd", "teacher.path=model"], "Divergence from the teacher"),
        (["loss.name=dpo", "eval.data.path=held_out.jsonl"], "held-out"),
    ],
    ids=["sft-then-distillation", "dpo"],
)
def test_a_run_without_rewards_gets_its_own_curves(options, shown):
    texts = {"chosen": "1", "rejected": "2"} if "loss.name=dpo" in options else {"response": "1"}
    for name, prompt in (("prompts.jsonl", "say 1"), ("held_out.jsonl", "say 2")):
        Path(name).write_text(json.dumps({"prompt": prompt, **texts}) + "\n")
    train_here(*options, "steps=1")
    path = Path("report.html")
    assert write_report(Path("out"), path) == []
    page = path.read_text(encoding="utf-8")
    assert (shown in page, ">Loss<" in page, ">Training<" in page, ">Reward<" in page) == (True, True, True, False)


def test_each_phase_counts_up_to_its_total():
    with last_lines() as lines:
        [line] = train_here(*REWARD, "steps=1")
    size = sum(weight.nbytes for weight in load_file("model/model.safetensors").values()) / 2**20
    assert {
        f"Loading the model | {size:.1f} of {size:.1f} MiB of weights read",
        f"Generating | 16 of 16 responses | {line['tokens/generated']} tokens",
        "Grading | 16 of 16 responses",
        "Training | ",
    } <= set(lines)
    assert any(one.startswith("Saving the model | ") and "exported" in one for one in lines)


def test_episodes_are_counted_as_they_end():
    Path("second_waits.py").write_text(SECOND_WAITS)
    sizes = "rollout={function: 'second_waits:play', prompts_per_step: 1, samples_per_prompt: 2, max_new_tokens: 2}"
    [line] = train_here(sizes, "reward.name=none", "steps=1")
    assert line["reward/mean"] == 0.5


def test_a_profile_changes_no_result_and_a_full_disk_costs_only_the_profile(monkeypatch, capsys):
    def disk_is_full(*arguments):
        raise OSError("No space left on device")

    profiled = train_here(*REWARD, "log.profile_step=1")
    assert [str(path) for path in Path("out").rglob("*.gz")] == ["out/profile/step-000001/rank-0.json.gz"]
    monkeypatch.setattr("megatron_rl.step.profiling.shutil.copyfileobj", disk_is_full)
    assert untimed(train_here(*REWARD, "log.profile_step=2")) == untimed(profiled)
    assert "Warning: The profile cannot be written" in capsys.readouterr().out
    assert [str(path) for path in Path("out").rglob("*.gz")] == ["out/earlier-1/profile/step-000001/rank-0.json.gz"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{profile_step: 3}", "past the last step"),
        ("{profile_step: 1, profile_ranks: [1]}", "the last rank is 0"),
        ("{profile_ranks: [0]}", "no effect without profile_step"),
    ],
)
def test_a_profile_that_would_never_be_recorded_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        train_here(f"log={options}")
