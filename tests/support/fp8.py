"""Block FP8 by transformers' quantizer and by ours, and tiny models whose sizes fill real blocks."""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from megatron_rl.weights.bucket import Bucket, Layout

WIDE = {"hidden_size": 128, "num_hidden_layers": 2, "intermediate_size": 256, "initializer_range": 0.05}
WIDE_MOE = WIDE | {"head_dim": 128, "num_attention_heads": 2, "moe_intermediate_size": 128}


def stated(size=128, **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [size, size], **more}


def by_transformers(tensors, block=(128, 128), scale_fmt="float"):
    options = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    found = Fp8Quantize(SimpleNamespace(quantization_config=options)).convert(tensors)
    # SGLang holds powers of two in fp32 too.
    return {name: one.float() if name.endswith("_scale_inv") else one for name, one in found.items()}


def new_bucket(layout, device="cpu"):
    return Bucket(layout, torch.empty(layout.nbytes, dtype=torch.uint8, device=device))


def bucket_of(tensors, device="cpu"):
    bucket = new_bucket(Layout({name: (one.shape, one.dtype) for name, one in tensors.items()}), device)
    for name, view in bucket.layout.views(bucket.buffer).items():
        view.copy_(tensors[name])
    return bucket


def by_stage(stage, tensors):
    result = stage(bucket_of(tensors), new_bucket)
    return result.layout.views(result.buffer)


def assert_same_bytes(found, wanted):
    assert {name: (one.shape, one.dtype) for name, one in found.items()} == {
        name: (one.shape, one.dtype) for name, one in wanted.items()
    }
    as_bytes = lambda one: one.contiguous().view(torch.uint8)  # noqa: E731
    assert [name for name in wanted if not torch.equal(as_bytes(found[name]), as_bytes(wanted[name]))] == []
