"""The schedule of asynchronous rollouts, against a simulated clock."""

import itertools
import random

import pytest

from benchmarks import async_rollouts as bench
from megatron_rl.trainer.schedule import Schedule


def seconds_of_run(durations, size, staleness, steps, training):
    schedule, now, ends = Schedule(size, staleness), 0.0, {}
    for left in range(steps, 0, -1):
        ends |= {group: now + durations[group] for group in schedule.begin_step(left)}
        while (taken := schedule.take({group for group, end in ends.items() if end <= now})) is None:
            now = min(end for end in ends.values() if end > now)
        ends, now = {group: end for group, end in ends.items() if group not in taken}, now + training
    return now


def fit(deadlines, first_step, size):
    """Whether the steps from `first_step` on can take every group in time."""
    return all(sum(one <= last for one in deadlines) <= (last - first_step + 1) * size for last in deadlines)


def test_every_group_is_taken_once_and_in_time_and_a_step_waits_only_if_it_must():
    for seed in range(300):
        rng = random.Random(seed)
        size, staleness, steps = rng.randint(1, 3), rng.choice([0, 1, 2, 3, 50]), rng.randint(1, 7)
        size = 1 if staleness == 50 else size
        schedule, deadlines, ready, trained = Schedule(size, staleness), {}, set(), []
        for step in range(1, steps + 1):
            latest = min(step + staleness, steps)
            deadlines |= dict.fromkeys(schedule.begin_step(steps - step + 1), latest)
            assert len(deadlines) == (latest - step + 1) * size
            while (taken := schedule.take(ready)) is None:
                for choice in itertools.combinations(ready, size):
                    assert not fit([one for group, one in deadlines.items() if group not in choice], step + 1, size)
                running = sorted(deadlines.keys() - ready)
                group = running[-1] if seed % 2 else rng.choice(running)  # the oldest group is the slowest
                if rng.random() < 0.2:
                    schedule.restart(group)
                    deadlines[group] = latest
                else:
                    ready.add(group)
            assert len(taken) == size
            assert ready.issuperset(taken)
            assert min([deadlines.pop(group) for group in taken]) >= step
            ready, trained = ready - set(taken), trained + taken
        assert sorted(trained) == list(range(steps * size))


@pytest.mark.parametrize("training", [0.0, 1.0])
def test_the_benchmarks_episodes_take_a_third_of_the_time_at_a_staleness_of_four(training):
    durations = list(map(max, bench.tool_seconds(seed=0)))
    in_turn, overlapped = (seconds_of_run(durations, bench.PROMPTS, one, bench.STEPS, training) for one in (0, 4))
    assert in_turn / overlapped > 3
