"""In the trainer an episode is one attempt, whatever its rollout function returns and however it fails."""

import asyncio
import itertools
import re
import sys
import threading
import time

import pytest

from megatron_rl import InputError, MegatronWorker, RolloutError, Sample
from megatron_rl.rollout import EmbeddedEngine
from tests.support.runs import in_this_process, make_run_folder, train_here

STALE = ["rollout.max_staleness=1"]


@pytest.fixture
def updates(monkeypatch):
    seen, step = [], MegatronWorker.train_step
    monkeypatch.setattr(MegatronWorker, "train_step", lambda *call: seen.append(call[1]) or step(*call))
    return seen


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Run steps of one group of four. `then(episode, number)` follows the model's first turn."""
    monkeypatch.chdir(make_run_folder(tmp_path))

    def run(then, *options):
        numbers = itertools.count()

        async def rollout(episode, task):
            number = next(numbers)
            await episode.generate(max_new_tokens=2, stop_token_ids=[])
            result = then(episode, number)
            return await result if asyncio.iscoroutine(result) else result

        monkeypatch.setattr(sys.modules[__name__], "rollout", rollout, raising=False)
        section = f"rollout={{function: '{__name__}:rollout', prompts_per_step: 1, samples_per_prompt: 4}}"
        return train_here(section, "rollout.max_new_tokens=12", "steps=1", "reward.name=none", *options)

    with in_this_process():
        yield run


@pytest.mark.parametrize(("name", "won", "lost"), [("grpo", 1.5, -0.5), ("rloo", 1, -1 / 3), ("opmd", 0.75, -0.25)])
def test_an_episode_counts_once_in_the_baseline_and_in_the_metrics(play, updates, name, won, lost):
    [line] = play(lambda episode, n: [episode.sample(reward=n == 0)] * (5 if n == 0 else 1), f"advantage.name={name}")
    assert (line["reward/mean"], line["tokens/generated"]) == (0.25, 8)
    assert [float(sample.advantages) for sample in updates[0]] == pytest.approx([won] * 5 + [lost] * 3, rel=1e-5)


def test_an_episodes_samples_are_graded_once_on_its_separate_turns(play, updates, monkeypatch):
    async def two_turns(episode, number):
        first = episode.sample()
        episode.observe([5])
        await episode.generate(max_new_tokens=3, stop_token_ids=[])
        played.append(episode)
        return [first, episode.sample()]

    played, graded = [], []
    monkeypatch.setattr(sys.modules[__name__], "grade", lambda one: graded.append(one) or len(graded), raising=False)
    play(two_turns, f"reward={{name: '{__name__}:grade', timeout: null}}")
    words = ["", "", "user", "system", "assistant", "say", *map(str, range(99))]
    turns = [[" ".join(filter(None, (words[at] for at in turn.tokens))) for turn in one.turns] for one in played]
    assert [(list(attempt.turns), attempt.text) for attempt in graded] == [(one, "\n\n".join(one)) for one in turns]
    assert [sample.extra["reward"] for sample in updates[0]] == [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(("says_so_last", "cut_off"), [(False, 1), (True, 0)])
def test_an_episode_that_overflows_after_its_last_sample_is_cut_off(play, says_so_last, cut_off):
    def overflow(episode, number):
        earlier = episode.sample(reward=number).replace(extra={"reward": number, "stopped": True})
        episode.observe([5] * 20)
        return episode.sample(reward=number, stopped=True) if says_so_last else earlier

    assert play(overflow)[0]["response/cut_off_fraction"] == cut_off


def test_what_a_rollout_function_puts_on_its_samples_is_used_or_refused(play, updates):
    def own(episode, number):
        return episode.sample().replace(advantages=[3, -1], old_logprobs=[-2, -2])

    play(own, "rollout.samples_per_prompt=1", "rollout.prompts_per_step=2", "updates_per_rollout=2")
    assert [(one.advantages.tolist(), one.old_logprobs.tolist()) for [one] in updates] == [([3, -1], [-2, -2])] * 2
    with pytest.raises(InputError, match="advantages of their own, on which the advantage section"):
        play(own, "advantage.kl_coef=0.1")
    with pytest.raises(InputError, match="the trainer sets the groups"):
        play(lambda episode, _: episode.sample(reward=0).replace(group="mine"))
    with pytest.raises(InputError, match="Every advantage would be 0"):
        play(lambda episode, _: episode.sample(reward=1), "rollout.samples_per_prompt=1")


async def exit_in_a_task():
    async def leave():
        sys.exit()

    await asyncio.gather(leave())


async def ignore_cancellation():
    for _ in range(2):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            continue


async def block_in_a_task():
    async def block():
        time.sleep(60)

    await asyncio.gather(block())


FAULTS = {
    "raises": ("errors", lambda _: 1 / 0),
    "exits": ("errors", lambda _: sys.exit()),
    "exits in a task": ("errors", lambda _: exit_in_a_task()),
    "returns nothing": ("errors", lambda _: None),
    "returns a bad sample": ("errors", lambda episode: episode.sample(reward=0).replace(loss_mask=[1])),
    "is over the budget": ("errors", lambda _: Sample(prompt=[3] * 9000, response=[3], extra={"reward": 0})),
    "gives no number": ("not_numbers", lambda episode: [episode.sample(reward=r) for r in (1, float("nan"))]),
    "waits": ("timeouts", lambda _: asyncio.sleep(60)),
    "ignores cancellation": ("timeouts", lambda _: ignore_cancellation()),
    "waits for a thread": ("timeouts", lambda _: asyncio.to_thread(threading.Event().wait)),
    "blocks": ("timeouts", lambda _: time.sleep(60)),
    "holds the interpreter": ("timeouts", lambda _: re.match(r"(a+)+$", "a" * 60 + "b")),
    "blocks in a task": ("timeouts", lambda _: block_in_a_task()),
}


@pytest.mark.timeout(50)
@pytest.mark.parametrize("name", FAULTS)
def test_a_failed_episode_is_left_out_counted_and_named(play, updates, capsys, name):
    kind, fault = FAULTS[name]
    options = ["reward.max_failed_fraction=0.25", "rollout.episode_timeout=0.5"]
    [line] = play(lambda episode, n: fault(episode) if n == 1 else episode.sample(reward=n), *options)
    assert (line[f"reward/{kind}"], line["reward/mean"], len(updates[0])) == (1, 5 / 3, 3)
    assert "prompts.jsonl, line" in capsys.readouterr().out


def test_too_many_failed_episodes_stop_the_run_and_an_engines_failure_is_no_episodes(play):
    with pytest.raises(InputError, match=r"prompts\.jsonl, line \d: it raised ZeroDivisionError at .*, line \d+"):
        play(lambda episode, number: episode.sample(reward=1 / number))

    def fail(*_):
        raise ExceptionGroup("as a TaskGroup raises it", [RolloutError("no server answers")])

    with pytest.raises(RolloutError, match="no server answers"):
        play(fail, "reward.max_failed_fraction=0.9")


def test_the_models_turns_do_not_count_against_an_episodes_deadline(play, monkeypatch):
    async def slow(engine, prompt, **options):
        await asyncio.sleep(1)
        return await complete(engine, prompt, **options)

    complete = EmbeddedEngine.complete
    monkeypatch.setattr(EmbeddedEngine, "complete", slow)
    [line] = play(lambda episode, number: episode.sample(reward=number), "reward.timeout=0.5")
    assert line["reward/timeouts"] == 0


@pytest.mark.parametrize("options", [[], STALE], ids=["in turn", "ahead"])
def test_every_episode_may_be_in_a_thread_at_once(play, options):
    async def run_agent(episode, number):
        await asyncio.to_thread(everyone.wait)
        return episode.sample(reward=number)

    everyone = threading.Barrier(48, timeout=30)
    assert play(run_agent, *options, "rollout.samples_per_prompt=48")[0]["reward/errors"] == 0


@pytest.mark.timeout(50)
def test_an_episode_that_blocks_a_rollout_drawn_ahead_ends_the_run_with_its_row(play):
    released = threading.Event()

    def then(episode, number):
        return episode.sample(reward=number == 5 and released.wait())

    try:
        with pytest.raises(InputError, match=r"prompts\.jsonl, line \d: .* has blocked all episodes"):
            play(then, *STALE, "steps=2", "rollout.episode_timeout=0.3")
    finally:
        released.set()


@pytest.mark.parametrize("options", [[], STALE], ids=["in turn", "ahead"])
def test_one_event_loop_serves_every_step_and_evaluation(play, options):
    async def share(episode, number):
        async with sandbox:
            await asyncio.sleep(0.001)
        loops.add(asyncio.get_running_loop())
        return episode.sample(reward=number % 2)

    sandbox, loops = asyncio.Semaphore(1), set()
    assert len(play(share, *options, "steps=3", "eval={data: {path: prompts.jsonl}, every: 1}")) == 4
    assert [loop.is_closed() for loop in loops] == [True]
