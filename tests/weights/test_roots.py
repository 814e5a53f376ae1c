"""Which rank broadcasts to which ranks of the servers, as replicas die and come back."""

from collections import Counter

import pytest

from megatron_rl.weights.transports.process_group import _audiences, _place


@pytest.mark.parametrize("lane", [range(4), range(16, 32), range(64)], ids=str)
def test_the_other_replicas_keep_their_groups_when_one_is_launched_again(lane):
    def place(urls, linked):
        shares = [frozenset({0}), frozenset({1})]
        return _place([one for url in urls for one in _audiences(url, shares)], lane, linked)

    first = place("abcdefgh", {})
    survivors = {audience: root for audience, root in first.items() if audience.url != "c"}
    assert place("abdefgh", first) == survivors
    alone = place("C", survivors)  # as for the full update beside a delta
    together = place("abCdefgh", survivors | alone)
    assert together == survivors | alone
    assert sorted(Counter(together.values()).values()) == sorted(Counter(first.values()).values())
