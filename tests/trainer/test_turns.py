"""Where the model's turns are in an episode's samples."""

from megatron_rl import Sample
from megatron_rl.rollout import Completion
from megatron_rl.trainer.turns import turn_spans


def model_turns(*arguments):
    return [sample.response[start:end].tolist() for sample, start, end in turn_spans(*arguments)]


def test_turns_end_at_a_stop_token_or_an_observation_and_a_repeated_one_counts_once():
    whole = Sample(prompt=[3], response=[7, 1, 8, 9, 5, 7, 1], loss_mask=[1, 1, 1, 1, 0, 1, 1])
    snapshot, summarized = Sample(prompt=[3], response=[7, 1, 8]), Sample(prompt=[4], response=[7, 1])
    samples = [snapshot, whole, Sample(prompt=[3], response=[]), summarized]
    assert model_turns(samples, [], {1}) == [[7, 1], [8, 9], [7, 1], [7, 1]]


def test_a_turns_own_stop_token_splits_no_other_turn_and_a_turn_that_was_cut_off_goes_on():
    parts = [([7, 5], "stop"), ([8, 5], "length"), ([9, 1], "stop")]
    taken = [Completion(tokens=tokens, logprobs=[], stop_reason=why, weight_version=0) for tokens, why in parts]
    assert model_turns([Sample(prompt=[3], response=[7, 5, 8, 5, 9, 1])], taken, {1}) == [[7, 5], [8, 5, 9, 1]]


def test_different_turns_after_the_same_tokens_all_count():
    samples = [Sample(prompt=[3], response=response) for response in ([7, 1], [8, 9, 1], [7, 1])]
    assert model_turns(samples, [], {1}) == [[7, 1], [8, 9, 1]]
