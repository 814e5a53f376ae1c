"""Mamba-2's recurrence over a prefix tree, against its definition, one sample and one token at a time in fp64."""

import torch

from megatron_rl.device import Device
from megatron_rl.kernels.lineage import Lineage, tree_scan
from tests.support.recurrences import forked_pack


def _by_definition(pack, query, key, value, decay):
    query, key = (one.repeat_interleave(value.shape[1] // one.shape[1], 1) for one in (query, key))
    outputs = {}
    for history in pack.histories:
        state = 0
        for at in (at for run in history for at in range(run.start, run.stop)):
            state = decay[at, :, None, None].exp() * state + key[at, :, :, None] * value[at, :, None]
            outputs[at] = (query[at, :, :, None] * state).sum(1)
    return torch.stack([outputs[at] for at in range(len(value))])


def state_space_error(kernels, dtype, place, *, heads=4, groups=2, state_size=20, width=12):
    """Return the worst relative error of the outputs and the four gradients. Some heads remember the whole pack."""
    pack, generator = forked_pack(), torch.Generator().manual_seed(0)
    shapes = [(groups, state_size), (groups, state_size), (heads, width), (heads, width), (heads,)]
    *vectors, pull, rates = (torch.randn(len(pack.tokens), *shape, generator=generator).to(dtype) for shape in shapes)
    operands = [*vectors, -rates.float().exp() * torch.logspace(-2.5, 0, heads)]

    leaves = [one.double().requires_grad_() for one in operands]
    outputs = _by_definition(pack, *leaves)
    wanted = outputs.detach(), *torch.autograd.grad(outputs, leaves, pull.double())

    device = Device(torch.device(place))
    lineage, leaves = Lineage(pack, device), [device.take(one).requires_grad_() for one in operands]
    outputs = tree_scan(kernels.state_space, [lineage.in_level_order(one) for one in leaves], lineage, kernels.layers)
    found = outputs.detach(), *torch.autograd.grad(outputs, leaves, device.take(pull))
    errors = [(ours.cpu() - theirs).norm() / theirs.norm() for ours, theirs in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).max())
