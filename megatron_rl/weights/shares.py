"""Which experts each rank of a server needs, and how many bytes it has been sent.

A rank is left without an expert only where the server's flags prove that it does not hold that expert.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from megatron_rl.weights.bucket import Share

# With any of these, a rank may hold other experts than its own block, or the experts move while the server runs.
_REARRANGING = ("enable_eplb", "ep_num_redundant_experts", "elastic_ep_backend")


def has_blocks_of_experts(facts: Mapping[str, Any]) -> bool:
    """Whether each expert-parallel rank holds one block of consecutive experts for as long as the server runs."""
    is_plain = facts.get("init_expert_location") == "trivial" and not any(map(facts.get, _REARRANGING))
    return is_plain and facts["ep_size"] > 1 and facts["dwdp_size"] == 1


def rank_shares(facts: Mapping[str, Any], experts: int) -> list[Share]:
    """Return the share of each rank of a server that has such blocks, as SGLang's `derive_spawn_ranks` places them."""
    parts, copy = facts["ep_size"], facts["tp_size"] // facts["moe_dp_size"]  # the ranks that hold each expert once
    blocks = [frozenset(range(part * experts // parts, (part + 1) * experts // parts)) for part in range(parts)]
    return [blocks[rank % copy // (copy // parts)] for rank in range(facts["tp_size"] * facts["pp_size"])]


def joined(needs: Iterable[tuple[int, Share]]) -> dict[int, Share]:
    """Return for each rank, in order, the share that covers all that are listed for it."""
    shares: dict[int, Share] = {}
    for rank, share in needs:
        earlier = shares.get(rank, frozenset())
        shares[rank] = None if share is None or earlier is None else earlier | share
    return dict(sorted(shares.items()))


class Traffic(NamedTuple):
    """Attributes:
    sent: The bytes of an update's tensors, each counted once.
    by_rank: By URL, the bytes that each rank of the server has received.
    """

    sent: int
    by_rank: dict[str, list[int]]


def traffic(counts: Iterable[tuple[int, Counter[int | None]]], shares: Mapping[str, Sequence[Share]]) -> Traffic:
    """`counts` has, for each of our ranks, its lane and the bytes of its buckets by expert. Lanes share no tensor."""
    lanes: dict[int, Counter[int | None]] = defaultdict(Counter)
    for lane, own in counts:
        lanes[lane] |= own
    total: Counter[int | None] = sum(lanes.values(), Counter())

    @cache
    def size(share: Share) -> int:
        return total.total() if share is None else total[None] + sum(total[expert] for expert in share)

    return Traffic(size(None), {url: [size(share) for share in ranks] for url, ranks in shares.items()})
