"""The schedule of asynchronous rollouts, against a simulated clock."""

import itertools
import random

import pytest

from benchmarks import async_rollouts as bench
from megatron_rl.trainer.schedule import Schedule


def simulate(durations, size, staleness, steps, training):
    """Return the run's seconds, and each group's staleness."""
    schedule, now, ends, began, ages = Schedule(size, staleness), 0.0, {}, {}, {}
    for step in range(steps):
        for group in schedule.begin_step(steps - step, sum(end <= now for end in ends.values())):
            ends[group], began[group] = now + durations[group], step
        while (taken := schedule.take({group for group, end in ends.items() if end <= now})) is None:
            now = min(end for end in ends.values() if end > now)
        ages |= {group: step - began[group] for group in taken}
        ends, now = {group: end for group, end in ends.items() if group not in taken}, now + training
    return now, ages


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
            deadlines |= dict.fromkeys(schedule.begin_step(steps - step + 1, len(ready)), latest)
            assert size <= len(deadlines) <= (latest - step + 1) * size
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
            ready |= set(deadlines) if rng.random() < 0.5 else set()  # a long step
        assert sorted(trained) == list(range(steps * size))


@pytest.mark.parametrize("training", [0.0, 1.0])
def test_the_benchmarks_episodes_take_a_third_of_the_time_at_a_staleness_of_four(training):
    durations = list(map(max, bench.tool_seconds(seed=0)))
    in_turn, overlapped = (simulate(durations, bench.PROMPTS, one, bench.STEPS, training)[0] for one in (0, 4))
    assert in_turn / overlapped > 3


def test_the_window_follows_the_speed_of_the_engine_and_fast_groups_overtake_a_slow_one():
    durations = [0.5] * 320 + [4.0] * 480
    durations[200] = 3.5
    seconds, ages = simulate(durations, size=8, staleness=4, steps=100, training=1.0)
    assert ages[200] == 4
    assert max(ages[group] for group in range(201, 300)) == 2
    assert seconds < 1.1 * 100
