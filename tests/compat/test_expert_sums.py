import torch

from megatron_rl.compat.megatron import repeatable_expert_sums, token_dispatcher


def test_megatrons_dispatcher_adds_a_tokens_copies_and_their_gradients_without_rounding_on_the_way():
    """In bf16, 256 + 1 is 256."""
    terms, routes = torch.tensor([[256.0], [1], [1], [1], [1]]).bfloat16().repeat(1, 8), torch.ones(1, 5).bool()
    token = torch.zeros(1, 8, dtype=torch.bfloat16, requires_grad=True)
    with repeatable_expert_sums():
        copies, _, sources, *_ = token_dispatcher.permute(token, routes, num_out_tokens=5, fused=False)
        total = token_dispatcher.unpermute(terms.requires_grad_(), sources, restore_shape=token.shape, fused=False)
    # On a CPU Megatron's own sums give the same values, so only the graph shows whose they are.
    assert [one.grad_fn.name() for one in (copies, total)] == ["_MakeCopiesBackward", "_AddCopiesBackward"]
    copies.backward(terms)
    assert total.tolist() == token.grad.tolist() == [[260] * 8]
