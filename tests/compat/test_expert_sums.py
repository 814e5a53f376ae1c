import torch

from megatron_rl.compat.megatron import moe_utils, token_dispatcher
from megatron_rl.compat.moe import mended_moe
from megatron_rl.kernels.sets import CPU_KERNELS


def test_megatrons_dispatcher_adds_a_tokens_copies_and_their_gradients_without_rounding_on_the_way():
    """In bf16, 256 + 1 is 256."""
    terms, routes = torch.tensor([[256.0], [1], [1], [1], [1]]).bfloat16().repeat(1, 8), torch.ones(1, 5).bool()
    token = torch.zeros(1, 8, dtype=torch.bfloat16, requires_grad=True)
    with mended_moe(CPU_KERNELS):
        copies, _, sources, *_ = token_dispatcher.permute(token, routes, num_out_tokens=5, fused=False)
        total = token_dispatcher.unpermute(terms.requires_grad_(), sources, restore_shape=token.shape, fused=False)
    # On a CPU Megatron's own sums give the same values, so only the graph shows whose they are.
    assert [one.grad_fn.name() for one in (copies, total)] == ["_MakeCopiesBackward", "_AddCopiesBackward"]
    copies.backward(terms)
    assert total.tolist() == token.grad.tolist() == [[260] * 8]


def test_sorting_chunks_gives_megatrons_own_order_and_gradient():
    generator = torch.Generator().manual_seed(0)
    for chunks in (torch.arange(12), torch.arange(12).view(3, 4).T.flatten()):
        sizes = torch.randint(3, (12,), generator=generator)
        rows, weights, slope = (
            torch.randn(int(sizes.sum()), 5, generator=generator).requires_grad_() for _ in range(3)
        )
        with mended_moe(CPU_KERNELS):
            both = token_dispatcher.sort_chunks_by_idxs, moe_utils.sort_chunks_by_idxs
        assert both[0] is not both[1]
        outputs = [sort(rows, sizes, chunks, probs=weights, fused=False) for sort in both]
        found, wanted = ([*pair, *torch.autograd.grad(pair, (rows, weights), (slope, slope))] for pair in outputs)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
