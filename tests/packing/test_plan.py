import dataclasses
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import driver_scale
from megatron_rl import InputError, Sample
from megatron_rl.losses import GKDLoss, GRPOLoss
from megatron_rl.packing.pack import build_pack
from megatron_rl.packing.plan import ModelCosts, plan
from megatron_rl.packing.validate import Routers
from tests.support.losses import loss_from
from tests.support.strategies import batches, trees
from tests.support.workers import config, train_once

COSTS = ModelCosts(vocab_size=1000, attention_pair=0.002, head_token=0.2, routers=Routers([True], 2, 1))
ANY_COSTS = st.sampled_from([COSTS, dataclasses.replace(COSTS, enough_tokens=12)])


def micro_batches(shards):
    return [[shard.indices[at] for at in members] for shard in shards for members in shard.micro_batches]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(batches(), st.integers(1, 5), st.integers(16, 60), st.booleans(), st.sampled_from([1, 3]), ANY_COSTS)
def test_every_sample_is_placed_once_within_the_budget(samples, dp, budget, share, pp, costs):
    options = config(
        "any", parallel={"dp": dp, "pp": pp, "vpp": pp}, packing={"max_tokens": budget, "share_prefixes": share}
    )
    shards = plan(samples, GRPOLoss(), options, costs)

    assert sorted(index for shard in shards for index in shard.indices) == list(range(len(samples)))
    assert all(samples[index] is sample for shard in shards for index, sample in zip(shard.indices, shard, strict=True))
    needed = [index for index, sample in enumerate(samples) if sample.trained.any() and sample.advantages != 0]
    assert sorted(index for members in micro_batches(shards) for index in members) == needed
    [count] = {len(shard.micro_batches) for shard in shards}
    assert count % pp == 0
    for members in micro_batches(shards):
        assert build_pack([samples[index] for index in members], share=share).computed_tokens <= budget
    assert shards[0].summary.trained_tokens == sum(int(sample.trained.sum()) for sample in samples)
    assert shards[0].summary.samples == len(samples)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(batches(), st.integers(1, 4), ANY_COSTS)
def test_whole_groups_stay_in_one_micro_batch(samples, dp, costs):
    budget = max(sum(len(s.prompt) + len(s.response) for s in samples if s.group == group) for group in range(6))
    loss = loss_from(None, whole_groups=True)
    shards = plan(samples, loss, config("any", parallel={"dp": dp}, packing={"max_tokens": budget}), costs)
    groups = [group for members in micro_batches(shards) for group in {samples[index].group for index in members}]
    assert sorted(groups) == sorted({sample.group for sample in samples if sample.trained.any()})


def test_a_group_over_the_budget_is_named():
    samples = [Sample(prompt=[index], response=[1] * 7, group="pair") for index in range(2)]
    with pytest.raises(InputError, match=r"group 'pair' \(samples\[0, 1\]\)"):
        plan(samples, loss_from(None, whole_groups=True), config("any", packing={"max_tokens": 8}), COSTS)


def test_ranks_with_too_few_samples_get_filler():
    samples = [Sample(prompt=[index], response=[1] * 7) for index in range(3)]
    shards = plan(samples, None, config("any", parallel={"dp": 2}, packing={"max_tokens": 8}), COSTS)
    assert sorted(micro_batches(shards)) == [[], [0], [1], [2]]


@pytest.mark.parametrize(("prompts", "dp"), [(64, 8), (9, 8), (1, 4)])
def test_ranks_get_like_costs_even_with_few_prompts(prompts, dp):
    rng = random.Random(0)
    samples = [
        Sample(prompt=[group] * 20, response=[member] * min(400, 1 + int(rng.lognormvariate(4, 0.7))))
        for group in range(prompts)
        for member in range(16)
    ]
    shards = plan(samples, None, config("any", parallel={"dp": dp}, packing={"max_tokens": 2048}), COSTS)
    loads = [sum(1.2 * len(s.response) + 0.001 * len(s.response) ** 2 for s in shard) for shard in shards]
    assert max(loads) <= 1.12 * sum(loads) / dp


def test_a_prompt_is_not_divided_when_the_ranks_are_balanced_without():
    samples = [Sample(prompt=[group] * 50, response=[1] * 10) for _ in range(4) for group in range(4)]
    shards = plan(samples, None, config("any", parallel={"dp": 2}), COSTS)
    assert [len({int(sample.prompt[0]) for sample in shard}) for shard in shards] == [2, 2]


@pytest.mark.parametrize(("enough", "cp", "count"), [(math.inf, 1, 1), (200, 1, 2), (100, 2, 2), (10, 1, 4)])
def test_enough_tokens_make_more_micro_batches_but_divide_no_prompt(enough, cp, count):
    samples = [Sample(prompt=[group] * 50, response=[turn] * 10) for turn in range(4) for group in range(4)]
    costs = dataclasses.replace(COSTS, enough_tokens=enough)
    found = micro_batches(plan(samples, None, config("any", parallel={"cp": cp}), costs))
    assert sorted(index for members in found for index in members) == list(range(16))
    assert [len({index % 4 for index in members}) for members in found] == [4 // count] * count


@pytest.mark.parametrize(("system_tokens", "groups"), [(20, [2] * 4), (1000, [8])])
def test_enough_tokens_repeat_a_system_prompt_only_if_it_is_short(system_tokens, groups):
    prompts = [[9] * system_tokens + [group] * 300 for group in range(8)]
    samples = [Sample(prompt=prompt, response=[turn] * 100) for turn in range(4) for prompt in prompts]
    found = micro_batches(plan(samples, None, config("any"), dataclasses.replace(COSTS, enough_tokens=1500)))
    assert [len({index % 8 for index in members}) for members in found] == groups


def test_a_cpu_worker_runs_unrelated_samples_in_micro_batches_of_at_most_2048_tokens(tiny):
    samples, sizes = [Sample(prompt=[first], response=[1] * 100) for first in range(22)], []

    def note_size(policy, batch):
        sizes.append(len(policy.logprobs))
        return policy.logprobs

    train_once(config(tiny("llama")), samples, loss_from(note_size))
    assert sizes == [1100, 1100]


def computed(samples):
    return build_pack(samples, share=True).computed_tokens


@settings(max_examples=150, derandomize=True, deadline=None)
@given(trees(), st.integers(1, 3), st.integers(96, 160), st.booleans())
def test_packs_of_prefix_trees_fit_the_budget_for_the_teacher_too(samples, dp, budget, teacher_prompts):
    if teacher_prompts:
        samples = [sample.replace(teacher_prompt=sample.prompt.flip(0)) for sample in samples]
    shards = plan(samples, GKDLoss(), config("any", parallel={"dp": dp}, packing={"max_tokens": budget}), COSTS)
    for views in (shards, [shard.for_teacher() for shard in shards]):
        assert sorted(index for members in micro_batches(views) for index in members) == list(range(len(samples)))
        assert all(computed([v[at] for at in members]) <= budget for v in views for members in v.micro_batches)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(trees())
def test_the_budget_is_spent_on_exactly_the_tokens_of_the_pack(samples):
    tokens, longest = computed(samples), max(len(sample.prompt) + len(sample.response) for sample in samples)
    for budget in (budget for budget in (tokens, tokens - 1) if budget >= longest):
        [shard] = plan(samples, None, config("any", packing={"max_tokens": budget}), COSTS)
        assert (len(shard.micro_batches) == 1) == (budget == tokens)


def test_a_pack_that_shares_less_than_the_step_suggests_is_divided():
    """Under the step's fork at 16, the four share 32 tokens. On their own they fork at 20, too near for one at 32."""
    tails = [[2] * 4 + [3] * 12 + [n] for n in (4, 5, 6)] + [[2] * 4 + [4], [7] * 24]
    samples = [Sample(prompt=[1] * 16 + tail, response=[0]) for tail in tails]
    assert computed(samples[:4]) > 41 >= computed(samples) - 24
    [shard] = plan(samples, None, config("any", packing={"max_tokens": 41}), COSTS)
    assert all(computed([shard[at] for at in members]) <= 41 for members in shard.micro_batches)


def test_samples_with_a_common_prefix_go_together():
    samples = [
        Sample(prompt=[system] * 100 + [task] * 20, response=[n] * 6)
        for n in range(2)
        for task in range(4)
        for system in range(2)
    ]
    shards = plan(samples, None, config("any", parallel={"dp": 2}, packing={"max_tokens": 160}), COSTS)
    assert [computed([samples[index] for index in members]) for members in micro_batches(shards)] == [160] * 4


@pytest.mark.parametrize("shape", driver_scale.SHAPES)
@pytest.mark.parametrize(("ranks", "scale"), [(8, 16), pytest.param(64, 1, marks=pytest.mark.slow)])
def test_the_busiest_rank_of_a_large_step_is_within_3_percent_of_the_mean(shape, ranks, scale):
    costs = dataclasses.replace(driver_scale.COSTS, attention_pair=driver_scale.COSTS.attention_pair * scale)
    world = driver_scale.make_world(ranks, driver_scale.LONGEST // scale, costs)
    shards = driver_scale.dispatch(world, driver_scale.make_step(shape, 128 * ranks, scale=scale))
    loads = [driver_scale.work(shard, costs).cost for shard in shards]
    assert max(loads) <= 1.03 * sum(loads) / ranks


@pytest.mark.parametrize("at", [0, 63, 64, 149])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"teacher_prompt": [1, -2]}, r"teacher_prompt\[1\] is token id -2"),
        ({"response": [3, 1000]}, r"response\[1\] is token id 1000"),
        ({"loss_mask": [1, math.nan]}, r"loss_mask\[1\] is nan"),
        ({"advantages": [1, math.inf]}, r"advantages\[1\] is inf"),
    ],
)
def test_one_bad_value_among_many_samples_is_named(at, change, message):
    plain = Sample(prompt=[1], response=[2, 3], advantages=1.0)
    samples = [plain, plain.replace(loss_mask=[0, 1], advantages=[math.nan, 1])] * 75
    assert sum(map(len, plan(samples, GRPOLoss(), config("any"), COSTS))) == 150
    samples[at] = plain.replace(**change)
    with pytest.raises(InputError, match=rf"samples\[{at}\]\.{message}"):
        plan(samples, GRPOLoss(), config("any"), COSTS)


def test_a_window_makes_a_long_sample_cost_less():
    """With full attention the long sample costs as much as four short ones, and in a window as much as two."""
    samples = [Sample(prompt=[at + 1] * (length - 1), response=[1, 2]) for at, length in enumerate([200] + [100] * 8)]
    options = config("any", parallel={"dp": 2}, packing={"max_tokens": 1000})
    full, windowed = ModelCosts(1000, 10.0, 0), ModelCosts(1000, 0, 0, windows=((10, 10.0),))
    beside = [
        next(len(batch.indices) - 1 for batch in plan(samples, None, options, costs) if 0 in batch.indices)
        for costs in (full, windowed)
    ]
    assert beside == [2, 3]
