"""Mamba-2's recurrence over a prefix tree, against its definition, one sample and one token at a time in fp64."""

import pytest
import torch

from megatron_rl.device import Device
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES
from megatron_rl.kernels.lineage import Lineage, tree_scan
from megatron_rl.kernels.state_space import chunked_state_space
from megatron_rl.packing.pack import build_pack
from tests.support.recent import tree_samples

PACK = build_pack(tree_samples()[5:], share=True)


def operands(heads=4, groups=2, state_size=20, width=12):
    """A query, a key, a value and a decay for each token, and a gradient for its output."""
    generator, tokens = torch.Generator().manual_seed(0), len(PACK.tokens)
    shapes = [(groups, state_size), (groups, state_size), (heads, width), (heads,), (heads, width)]
    query, key, value, rates, grad = (torch.randn(tokens, *shape, generator=generator) for shape in shapes)
    return query, key, value, -rates.exp() * torch.logspace(-2.5, 0, heads), grad


def by_definition(query, key, value, decay, grad):
    """Return the outputs and the four gradients."""
    leaves = [one.double().requires_grad_() for one in (query, key, value, decay)]
    query, key = (one.repeat_interleave(value.shape[1] // one.shape[1], 1) for one in leaves[:2])
    outputs = {}
    for history in PACK.histories:
        state = 0
        for at in (at for run in history for at in range(run.start, run.stop)):
            state = leaves[3][at, :, None, None].exp() * state + key[at, :, :, None] * leaves[2][at, :, None]
            outputs[at] = (query[at, :, :, None] * state).sum(1)
    whole = torch.stack([outputs[at] for at in range(len(value))])
    return whole.detach(), *torch.autograd.grad(whole, leaves, grad.double())


def over_the_tree(kernel, device, *operands):
    *leaves, grad = (device.take(one).requires_grad_() for one in operands)
    lineage = Lineage(PACK, device)
    assert len(lineage.levels) > 2
    outputs = tree_scan(kernel, [lineage.in_level_order(one) for one in leaves], lineage, TORCH_LAYER_PASSES)
    return outputs.detach(), *torch.autograd.grad(outputs, leaves, grad)


def errors(found, wanted):
    return [float((ours.cpu() - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, wanted, strict=True)]


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_the_chunked_form_follows_the_definition(groups):
    given = operands(groups=groups)
    found = over_the_tree(chunked_state_space, Device(torch.device("cpu")), *given)
    assert max(errors(found, by_definition(*given))) < 1e-6
