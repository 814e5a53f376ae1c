"""The FP8 stage gives the bytes that transformers' own quantizer gives."""

import pytest
import torch
import torch.nn.functional as F

from megatron_rl.weights import fp8
from megatron_rl.weights.fp8 import FP8Weights
from tests.support.fp8 import assert_same_bytes, by_stage, by_transformers


def matrices(shapes, dtype=torch.bfloat16):
    """The rows' sizes span several powers of ten, so that blocks have other scales, and some values are subnormal."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape):
        sizes = torch.randn(shape[0], 1, generator=generator).mul(3).exp()
        return (0.02 * sizes * torch.randn(shape, generator=generator)).to(dtype)

    return {f"m{at}.weight": draw(shape) for at, shape in enumerate(shapes)}


@pytest.mark.parametrize("chunk", [fp8._CHUNK, 70_000, 1], ids=["at-once", "two-at-a-time", "by-stripes"])
@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_matrices_and_scales_equal_those_of_transformers(monkeypatch, dtype, scale_fmt, chunk):
    monkeypatch.setattr(fp8, "_CHUNK", chunk)
    quantized = matrices([(128, 256), (128, 256), (256, 128)] * 3 + [(640, 384)], dtype)
    quantized["m0.weight"][:, :128] = 0
    kept = {
        "router.weight": quantized["m1.weight"].clone(),
        "norm.weight": torch.arange(7.0),
        "a": torch.ones(3).half(),
    }
    stage = FP8Weights(names=frozenset({*quantized, "in.another.bucket"}), powers_of_two=scale_fmt == "ue8m0")
    wanted = by_transformers(quantized, scale_fmt=scale_fmt) | kept
    assert_same_bytes(by_stage(stage, quantized | kept), wanted)


@pytest.mark.parametrize("chunk", [fp8._CHUNK, 1])
@pytest.mark.parametrize(("rows", "columns"), [(576, 256), (64, 128), (130, 200)])
def test_a_last_block_may_be_smaller(monkeypatch, rows, columns, chunk):
    monkeypatch.setattr(fp8, "_CHUNK", chunk)
    given = matrices([(rows, columns)] * 2)
    wanted = by_transformers({name: F.pad(one, (0, -columns % 128, 0, -rows % 128)) for name, one in given.items()})
    wanted |= {name: wanted[name][:rows, :columns] for name in given}
    assert_same_bytes(by_stage(FP8Weights(names=frozenset(given)), given), wanted)


def test_a_vanishing_block_becomes_zero_and_a_nan_stays_one():
    given = torch.ones(128, 384, dtype=torch.bfloat16)
    given[:, :128], given[0, 0], given[5, 130] = 1e-38, 0, torch.nan
    found = by_stage(FP8Weights(names=frozenset("w")), {"w": given})
    restored = found["w"].float() * found["w_scale_inv"].repeat_interleave(128, 1)
    given[:, :128] = 0
    torch.testing.assert_close(restored, given.float(), equal_nan=True)
