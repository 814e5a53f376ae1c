import math
from functools import partial

import numpy as np
import pytest
import torch

from megatron_rl import InputError
from megatron_rl.advantages import group_advantages, opmd_advantages, rloo_advantages


def test_groups_come_from_ids_and_not_from_places():
    assert group_advantages([1, 5, 3], ["a", "b", "a"]) == pytest.approx([-0.7071, 0, 0.7071], abs=1e-4)
    assert group_advantages(torch.tensor([1.0, 5, 3]), torch.tensor([7, 2, 7]), normalize=False) == [-1, 0, 1]


def test_equal_rewards_give_exactly_zero():
    assert group_advantages(torch.full((7,), 0.7), [0] * 7) == [0.0] * 7
    assert group_advantages([0.7] * 7, [0] * 7) == [0.0] * 7


def test_a_small_real_difference_survives():
    assert group_advantages([1.0, 1.00001], [0, 0]) == pytest.approx([-0.62, 0.62], abs=0.005)


@pytest.mark.parametrize(
    ("rewards", "groups", "message"),
    [
        ([1, float("nan")], [0, 0], r"rewards\[1\] is nan"),
        ([1, 2], [0], "2 rewards but 1"),
        ([1], [None], r"groups\[0\]"),
    ],
)
def test_bad_input_is_named(rewards, groups, message):
    with pytest.raises(InputError, match=message):
        group_advantages(rewards, groups)


def test_rloo_leaves_each_sample_out_of_its_own_baseline():
    assert rloo_advantages([1, 9, 2, 6], "abaa") == [-3, 0, -1.5, 4.5]
    assert rloo_advantages([0.7] * 7, [0] * 7) == [0.0] * 7


def test_opmd_baselines():
    assert opmd_advantages([1, 9, 3], "aba") == [-1, 9, 1]
    baseline = 0.5 * math.log((math.exp(1 / 0.5) + math.exp(3 / 0.5)) / 2)
    assert opmd_advantages([1, 9, 3], "aba", baseline="logavgexp", tau=0.5) == pytest.approx(
        [1 - baseline, 9, 3 - baseline]
    )
    assert opmd_advantages([5000, 5000], "aa", baseline="logavgexp") == [0, 0]
    with pytest.raises(InputError, match="positive tau"):
        opmd_advantages([1], "a", baseline="logavgexp", tau=0)


@pytest.mark.parametrize(
    "estimate", [group_advantages, rloo_advantages, opmd_advantages, partial(opmd_advantages, baseline="logavgexp")]
)
def test_an_episode_counts_once_however_many_samples_it_has(estimate):
    rewards, groups, counts = [0.1, 0.7, 0.3, 0.1, 0.1, 0.9], [0, 0, 0, 1, 1, 2], [5, 1, 2, 3, 1, 3]
    episodes = np.repeat(range(6), counts)
    found = estimate(np.take(rewards, episodes), np.take(groups, episodes), episodes=episodes)
    assert found == np.take(estimate(rewards, groups), episodes).tolist()


def test_samples_of_one_episode_keep_their_own_rewards():
    rewards, groups, episodes = [0, 1, 0.5], "ggg", "aab"  # both episodes have a mean of 0.5
    assert rloo_advantages(rewards, groups, episodes=episodes) == [-0.5, 0.5, 0]
    assert group_advantages(rewards, groups, episodes=episodes) == pytest.approx([-(2**0.5), 2**0.5, 0], rel=1e-5)
