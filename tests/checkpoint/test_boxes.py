import itertools

import pytest
import torch

from megatron_rl.bridges import WeightRule
from megatron_rl.bridges.pieces import Piece
from megatron_rl.checkpoint.boxes import boxes

WHOLE = torch.arange(1.0, 37).view(6, 6)


@pytest.mark.parametrize(
    ("rule", "parts"),
    [
        (WeightRule("down", [], dim=1), WHOLE.chunk(3, 1)),
        (WeightRule("gate and up", [], dim=0, parts=(1, 1)), [WHOLE[[rank, 3 + rank]] for rank in range(3)]),
        (WeightRule("qkv", [], dim=0, parts=(1, 1, 1), groups=2), WHOLE.chunk(3)),
        # Two ranks hold only padding.
        (WeightRule("vocabulary", [], dim=0, rows=6), torch.cat([WHOLE, torch.zeros(4, 6)]).chunk(5)),
    ],
)
def test_shards_cut_anywhere_cover_the_whole_exactly_once(rule, parts):
    for cuts in itertools.combinations_with_replacement(range(parts[0].numel() + 1), 2):
        total = torch.zeros_like(WHOLE)
        for index, part in enumerate(parts):
            piece = Piece(rule.name, None, rule.dim, index, len(parts), tuple(part.shape), part.dtype, rule)
            for start, shard in zip((0, *cuts), part.contiguous().view(-1).tensor_split(cuts), strict=True):
                for _, whole, (top, left), data in boxes("weights", piece, shard, start):
                    assert whole == WHOLE.shape
                    total[top : top + data.shape[0], left : left + data.shape[1]] += data
        assert torch.equal(total, WHOLE)
