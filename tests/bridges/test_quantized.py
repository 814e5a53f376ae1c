import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl import InputError
from megatron_rl.bridges.checkpoint import HFCheckpoint
from tests.support.quantized import INT4, int4, mxfp4

FP8 = {"quant_method": "fp8", "weight_block_size": [8, 5], "scale_fmt": "ue8m0"}


def opened(folder, tensors, options):
    (folder / "config.json").write_text(json.dumps({"text_config": {"quantization_config": options}}))
    save_file(tensors, folder / "model.safetensors")
    return HFCheckpoint(str(folder)).open()


def fp8(name, dtype):
    values, exponents = torch.randn(20, 44).to(torch.float8_e4m3fn), torch.randint(-9, 3, (3, 9))
    scales = (exponents + 127).byte() if dtype == torch.uint8 else (2.0**exponents).to(dtype)
    factors = torch.kron(2.0**exponents, torch.ones(8, 5))[:20, :44]
    return {name: values, f"{name}_scale_inv": scales}, values.float() * factors


FORMS = {
    "fp8": (FP8, lambda: fp8("a.weight", torch.float32)),
    "fp8-e8m0": (FP8, lambda: fp8("a.weight", torch.float8_e8m0fnu)),
    "fp8-bytes": (FP8, lambda: fp8("a.weight", torch.uint8)),
    "mxfp4": ({"quant_method": "mxfp4"}, lambda: mxfp4("a.weight", (3, 96, 10))),
    "int4": (INT4, lambda: int4("a.weight", torch.randn(6, 44))),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_slice_of_a_quantized_matrix_has_the_values_that_it_stands_for(tmp_path, form):
    options, make = FORMS[form]
    stored, meant = make()
    tensors = opened(tmp_path, stored, options)
    assert list(tensors) == ["a.weight"]
    assert torch.equal(tensors["a.weight"].contiguous(), meant)
    for dim, size in enumerate(meant.shape):
        for start, length in ((0, 1), (size - 1, 1), (size // 3 + 1, size // 2)):
            found = tensors["a.weight"].narrow(dim, start, length).contiguous()
            assert torch.equal(found, meant.narrow(dim, start, length))


@pytest.mark.parametrize(
    ("form", "name", "tensor", "message"),
    [
        ("mxfp4", "a.weight_scales", None, "lacks a.weight_scales"),
        ("mxfp4", "a.weight_scales", torch.ones(3, 10, 2).byte(), r"shapes \[3, 10, 3, 16\] and \[3, 10, 2\]"),
        ("mxfp4", "a.weight_scales", torch.ones(3, 10, 3), "a.weight_scales has dtype torch.float32"),
        ("int4", "a.weight_shape", torch.tensor([6, 43]), r"do not fit \[6, 43\] in groups of 4"),
        ("int4", "a.weight", torch.ones(6, 44), "holds a.weight twice"),
    ],
)
def test_parts_that_do_not_fit_are_refused(tmp_path, form, name, tensor, message):
    options, make = FORMS[form]
    stored = {name: one for name, one in (make()[0] | {name: tensor}).items() if one is not None}
    with pytest.raises(InputError, match=message):
        opened(tmp_path, stored, options)["a.weight"].contiguous()


@pytest.mark.parametrize(
    ("option", "value"), [("num_bits", 8), ("symmetric", False), ("actorder", "group"), ("strategy", "channel")]
)
def test_other_compressed_tensors_are_refused_by_option(tmp_path, option, value):
    options = copy.deepcopy(INT4)
    options["config_groups"]["group_0"]["weights"][option] = value
    with pytest.raises(InputError, match=f"with {option}={value!r} is not supported"):
        opened(tmp_path, {}, options)
