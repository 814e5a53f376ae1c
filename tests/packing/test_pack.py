import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl import Sample
from megatron_rl.packing.pack import build_pack
from tests.support.strategies import batches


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
@given(batches(min_size=0), st.booleans(), st.integers(1, 4), st.integers(1, 3))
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
