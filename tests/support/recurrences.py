"""The convolution and the delta rule over a prefix tree, and the same token by token on each sample alone, in fp64."""

import random

import torch
import torch.nn.functional as F

from megatron_rl import Sample
from megatron_rl.device import Device
from megatron_rl.kernels.convolution import tree_convolution
from megatron_rl.kernels.lineage import Lineage, tree_scan
from megatron_rl.packing.pack import build_pack


def forked_pack(share=True, cp=1):
    """Forks on four levels, segments that are shorter than the convolution or longer than a chunk, and a lone root."""
    rng = random.Random(0)
    root, turn, tail = ([rng.randrange(10, 99) for _ in range(count)] for count in (70, 9, 67))
    pairs = [(root, [1, 5]), ([*root, 2], [1, 5, 6]), ([*root, 2], [4, 5]), (root, [4, *tail]), ([7], [8, 9])]
    pairs += [([*root, 2, 3], [1, 5, 6]), ([*root, 2, 3], turn)]
    samples = [Sample(prompt=prompt, response=response) for prompt, response in pairs]
    return build_pack(samples, share=share, cp=cp)


def _results(function, operands):
    """Return the output and the gradients of all the operands."""
    leaves = [one.detach().requires_grad_() for one in operands]
    output = function(*leaves)
    pull = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output.detach(), *torch.autograd.grad(output, leaves, pull.to(output, non_blocking=True))]


def _largest_error(found, wanted):
    errors = [(ours.cpu().double() - exact).norm() / exact.norm() for ours, exact in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).max())


def _each_sample(pack, rows):
    """From the whole pack's rows in rank order."""
    return pack.uncut(rows.index_select(0, pack.key_order.to(rows.device, non_blocking=True)))


def convolution_error(kernels, pack, dtype=torch.float32, place="cpu", *, taps=4, has_bias=True, width=70):
    torch.manual_seed(0)
    shapes = [(len(pack.key_order), width), (width, taps), *[(width,)] * has_bias]
    operands, lineage = [torch.randn(shape).to(dtype) for shape in shapes], Lineage(pack, Device(torch.device(place)))

    def ours(rows, weight, bias=None):
        outputs = tree_convolution(rows, weight, bias, lineage, kernels.convolution, kernels.layers)
        return torch.cat(_each_sample(pack, lineage.in_rank_order(outputs)))

    def alone(rows, weight, bias=None):
        padded = [F.pad(one.T, (taps - 1, 0)) for one in _each_sample(pack, rows)]
        return F.silu(torch.cat([F.conv1d(one, weight[:, None], bias, groups=width).T for one in padded]))

    found = _results(ours, [one.to(place, non_blocking=True) for one in operands])
    return _largest_error(found, _results(alone, [one.double() for one in operands]))


def _token_by_token(query, key, value, decay, strength):
    served = value.shape[1] // key.shape[1]
    query, key = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(served, 1) for x in (query, key))
    state, outputs = value.new_zeros(*key.shape[1:], value.shape[2]), []
    for q, k, v, rate, share in zip(query, key, value, decay, strength, strict=True):
        state = state * rate.exp()[:, None, None]
        missing = v - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", share, k, missing)
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / key.shape[2] ** 0.5)
    return torch.stack(outputs)


def delta_rule_operands(tokens, dtype, key_dim=16, value_dim=24):
    """Two key heads serve four value heads, whose states last from a few tokens to a few hundred."""
    torch.manual_seed(0)
    heads = [torch.randn(tokens, *shape).to(dtype) for shape in ((2, key_dim), (2, key_dim), (4, value_dim))]
    return [*heads, -torch.rand(tokens, 4) * torch.tensor([0.01, 1, 0.1, 0.03]), torch.rand(tokens, 4)]


def delta_rule_error(kernels, pack, dtype=torch.float32, place="cpu"):
    operands, lineage = delta_rule_operands(len(pack.key_order), dtype), Lineage(pack, Device(torch.device(place)))

    def ours(*rows):
        outputs = tree_scan(kernels.delta_rule, list(map(lineage.in_level_order, rows)), lineage, kernels.layers)
        return torch.cat(_each_sample(pack, outputs))

    def alone(*rows):
        return torch.cat(list(map(_token_by_token, *(_each_sample(pack, one) for one in rows))))

    found = _results(ours, [one.to(place, non_blocking=True) for one in operands])
    return _largest_error(found, _results(alone, [one.double() for one in operands]))
