import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl import Sample
from megatron_rl.packing.pack import build_pack
from megatron_rl.sample import MIN_SEGMENT
from tests.support.strategies import batches, trees


def test_each_target_is_predicted_by_the_token_before_it():
    pack = build_pack([Sample(prompt=[10], response=[11, 12]), Sample(prompt=[20], response=[21])], share=True)
    assert pack.tokens.tolist() == [10, 11, 20]  # a last token predicts nothing, so it is not read
    assert (pack.tokens[pack.sources].tolist(), pack.targets.tolist()) == ([10, 11, 20], [11, 12, 21])


def test_a_mask_removes_targets_but_not_context():
    pack = build_pack([Sample(prompt=[10], response=[11, 12, 13], loss_mask=[1, 0, 1])], share=True)
    assert (pack.tokens.tolist(), pack.targets.tolist(), pack.lengths) == ([10, 11, 12], [11, 13], [2])


def test_a_shared_prompt_is_read_once():
    samples = [Sample(prompt=[1, 2, 3], response=[4, 5]), Sample(prompt=[1, 2, 3], response=[6, 7, 8])]
    pack = build_pack(samples, share=True)
    assert (pack.tokens.tolist(), pack.positions.tolist()) == ([1, 2, 3, 4, 6, 7], [0, 1, 2, 3, 3, 4])
    assert build_pack(samples, share=False).computed_tokens == 9


def test_padding_is_per_pack_and_never_guessed_from_token_values():
    samples = [Sample(prompt=[length], response=[0] * (length - 1)) for length in (2, 3, 5)]
    packs = [build_pack(samples, share=True, cp=2, cp_rank=rank, multiple=2) for rank in range(2)]
    assert [len(pack.tokens) for pack in packs] == [4, 4]
    assert sorted(torch.cat([pack.slots for pack in packs]).tolist()) == list(range(7))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(batches(min_size=0) | trees(), st.booleans(), st.integers(1, 4), st.integers(1, 3))
def test_every_target_sees_exactly_its_own_history(samples, share, cp, multiple):
    samples = [sample for sample in samples if sample.trained.any()]
    packs = [build_pack(samples, share=share, cp=cp, cp_rank=rank, multiple=multiple) for rank in range(cp)]
    [length] = {len(pack.tokens) for pack in packs}
    assert length % multiple == 0
    assert 0 < length * cp <= packs[0].computed_tokens + cp * multiple

    tokens = torch.cat([pack.tokens for pack in packs])[packs[0].key_order].tolist()
    positions = torch.cat([pack.positions for pack in packs])[packs[0].key_order].tolist()
    found = {}
    for pack in packs:
        assert [row for span in pack.spans for row in range(length)[span.queries]] == list(range(length))
        for slot, source, target in zip(pack.slots.tolist(), pack.sources.tolist(), pack.targets.tolist(), strict=True):
            queries, keys, prefixes = next(span for span in pack.spans if source < span.queries.stop)
            parts = *prefixes, slice(keys.start, keys.stop - (queries.stop - 1 - source))
            history = [token for part in parts for token in tokens[part]]
            assert [position for part in parts for position in positions[part]] == list(range(len(history)))
            assert slot not in found
            found[slot] = [*history, target]
    assert [found[slot] for slot in range(len(found))] == [
        sample.prompt.tolist() + sample.response[: at + 1].tolist()
        for sample in samples
        for at in sample.trained.nonzero().flatten().tolist()
    ]


def segments(samples):
    return build_pack(samples, share=True).edges.diff().tolist()


def test_a_system_prompt_is_read_once_across_groups():
    samples = [Sample(prompt=[1] * 40 + [task] * 5, response=[n, 9, 9]) for n in (4, 5) for task in (2, 3)]
    assert segments(samples) == [40, 5, 2, 2, 5, 2, 2]


def test_the_turns_of_a_conversation_are_one_segment():
    tokens = list(range(30))
    samples = [Sample(prompt=tokens[:start], response=tokens[start : start + 4]) for start in (26, 2, 8)]
    pack = build_pack(samples, share=True)
    assert (pack.tokens.tolist(), len(pack.spans)) == (tokens[:-1], 1)


@pytest.mark.parametrize(("common", "wanted"), [(3, [2, 5, 5]), (MIN_SEGMENT, [2 + MIN_SEGMENT, 2, 2])])
def test_a_few_common_tokens_get_no_segment_but_a_whole_prompt_does(common, wanted):
    assert segments([Sample(prompt=[1, 2], response=[7] * common + [n, 9, 9]) for n in (4, 5)]) == wanted
    assert segments([Sample(prompt=[1, 2, 3, n], response=[9, 9]) for n in (4, 5)]) == [5, 5]


def rows_read(sample, read_all):
    """Each token that the model reads, with its expert."""
    last = len(sample.response) - 1 if read_all else int(sample.trained.nonzero()[-1])
    tokens = sample.prompt.tolist() + sample.response[:last].tolist()
    experts = [0] * len(tokens) if sample.routed_experts is None else sample.routed_experts.flatten().tolist()
    return tuple(zip(tokens, experts, strict=False))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(trees(), st.booleans())
def test_samples_share_what_they_have_in_common_and_no_more(samples, read_all):
    pack, rows = build_pack(samples, share=True, read_all=read_all), [rows_read(s, read_all) for s in samples]
    places = [own.tolist() for own in pack.uncut(torch.arange(len(pack.tokens)))]
    assert list(map(len, places)) == list(map(len, rows))
    for one in range(len(samples)):
        for other in range(one):
            common = max(end for end in range(len(rows[one]) + 1) if rows[one][:end] == rows[other][:end])
            shared = len({*places[one]} & {*places[other]})
            assert places[one][:shared] == places[other][:shared]
            assert common - MIN_SEGMENT < shared <= common
            if common >= len(samples[one].prompt) == len(samples[other].prompt):
                assert shared >= len(samples[one].prompt)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(trees(), st.integers(1, 3), st.booleans())
def test_cut_and_uncut_give_each_sample_its_own_entries_back(samples, cp, read_all):
    packs = [build_pack(samples, share=True, cp=cp, cp_rank=rank, read_all=read_all) for rank in range(cp)]
    entries, filler = [torch.tensor(rows_read(s, read_all)) for s in samples], -torch.ones(len(packs[0].key_order), 2)
    parts = [pack.cut(entries, filler.long()) for pack in packs]
    for pack, part in zip(packs, parts, strict=True):
        assert torch.equal(part[:, 0], pack.tokens.where(pack.real, -1))
    assert all(map(torch.equal, packs[0].uncut(torch.cat(parts)[packs[0].key_order]), entries))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(trees())
def test_a_segment_is_followed_by_all_its_descendants(samples):
    path = ()
    for _, keys, prefixes in build_pack(samples, share=True).spans:
        assert prefixes == path[: len(prefixes)]
        path = (*prefixes, keys)
