"""Random tensors in the quantized forms of published checkpoints, with the values that they stand for."""

import torch

INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 4},
        }
    },
}


def int4(name, matrix):
    """The first weight of eight lies in the lowest bits of their int32, and each has 8 added to it."""
    groups = matrix.float().unflatten(1, (-1, 4))
    scales = (groups.abs().amax(2) / 7.5).bfloat16()
    steps = (groups / scales[..., None]).round().clamp(-8, 7)
    padded = torch.nn.functional.pad(steps.flatten(1).long() + 8, (0, -matrix.shape[1] % 8))
    packed = (padded.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()
    stored = {f"{name}_packed": packed, f"{name}_scale": scales, f"{name}_shape": torch.tensor(matrix.shape)}
    return stored, (steps.to(torch.int8) * scales[..., None]).flatten(1).float()


def mxfp4(name, shape):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()
