"""The recurrent layers' CUDA kernels. flash-linear-attention's are the real ones, in Triton's interpreter."""

import sys
from unittest import mock

import pytest
import torch

from megatron_rl import InputError, MegatronWorker, Sample, WorkerConfig
from megatron_rl.bridges import read_family
from megatron_rl.device import select_device
from megatron_rl.kernels.delta_rule import fla_delta_rule
from megatron_rl.kernels.lineage import Lineage, tree_scan
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.losses import SFTLoss
from megatron_rl.packing.pack import build_pack
from tests.support import recent
from tests.support.pretend_gpu.launch import on_pretend_gpus
from tests.support.recurrences import convolution_error, delta_rule_error, forked_pack


def measure(error, dtype, **changes):
    """Return the error, the kernels that ran, and where the host waited, except to read the results."""

    def run(gpu):
        kernels = choose_kernels(select_device("cuda").place)._replace(**changes)
        found = error(kernels, forked_pack(), dtype, "cuda")
        return found, set(gpu.ran), [where for where, _ in gpu.waits if not where.startswith("support/")]

    found, ran, waits = on_pretend_gpus(1, run)[0]
    assert waits == []
    return found, ran


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)], ids=str)
def test_the_convolution(dtype, limit):
    error, ran = measure(convolution_error, dtype)
    assert error < limit
    assert {"_convolve", "_rows_gradient"} <= ran


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 1e-6), pytest.param(torch.bfloat16, 1e-2, marks=pytest.mark.large)], ids=str
)
def test_the_delta_rule_uses_fla_except_in_fp32(dtype, limit):
    error, ran = measure(delta_rule_error, dtype)
    assert error < limit
    assert any("gated_delta_rule" in name for name in ran) == (dtype == torch.bfloat16)


def test_fla_gives_the_exact_gradients_where_nothing_rounds():
    """The interpreter has no TF32."""
    assert measure(delta_rule_error, torch.float32, delta_rule=fla_delta_rule)[0] < 1e-5


def test_only_a_recurrent_model_needs_fla_and_it_is_refused_before_any_collective(tmp_path, tiny):
    recent.cases()["qwen3_next"].config().save_pretrained(tmp_path)
    llama = tiny("llama")

    def run(gpu):
        def refusal(start):
            with pytest.raises(InputError, match="Gated DeltaNet layers need flash-linear-attention") as caught:
                start()
            return str(caught.value)

        def worker(path=tmp_path):
            return MegatronWorker(WorkerConfig(model={"path": str(path)}, device="cuda"))

        with mock.patch.dict(sys.modules, {"fla.ops": mock.Mock(), "fla": mock.Mock(__version__="0.5.0")}):
            found = [refusal(worker)]
            sys.modules["fla"].__version__ = "0.6.2"
            sys.modules["fla.backends"] = mock.Mock(**{"TileLangBackend.can_use.return_value": False})
            with mock.patch("triton.__version__", "3.6.0"):
                found.append(refusal(worker))
        sys.modules["fla"] = None
        found.append(refusal(worker))
        groups = len(gpu.nccl_calls)
        with worker(llama) as student:
            return groups, *found, refusal(lambda: student.init_teacher_model(str(tmp_path)))

    groups, old, miscompiled, missing, teacher = on_pretend_gpus(1, run)[0]
    assert groups == 1  # the default one, which was there before
    assert "0.5.0 is installed" in old
    assert "Triton 3.6.0 miscompiles" in miscompiled
    assert "pip install 'megatron-rl[fla]'" in missing
    assert teacher == missing


@pytest.mark.large
def test_a_layer_keeps_what_its_costs_say_and_the_host_never_waits(tmp_path):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    widths = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    path = recent.save_case(tmp_path, "qwen3_5_text", **heads, **widths, **layers)
    samples = [Sample(prompt=[5] * 500, response=[first] * 251) for first in (1, 2)]

    def run(gpu):
        marks = []

        def mark(*unused):
            marks.append(gpu.memory.allocated)

        with MegatronWorker(WorkerConfig(model={"path": path}, device="cuda")) as worker:
            [layer] = [one for one in worker.model_chunks[0].modules() if hasattr(one, "A_log")]
            layer.register_forward_pre_hook(mark)
            layer.register_forward_hook(mark)
            worker.train_step(samples, SFTLoss())
        return marks[1] - marks[0], [where for where, _ in gpu.waits]

    kept, waits = on_pretend_gpus(1, run)[0]
    family = read_family(path)
    assert kept == pytest.approx(1000 * 2 * family.layer(0).attention.costs(family.hf).saved, rel=0.15)
    assert not [where for where in waits if where.startswith(("kernels/", "attention/", "fused/"))]


@pytest.mark.large
@pytest.mark.parametrize(("kernel", "rates"), [("delta_rule", 2), ("state_space", 1)])
def test_short_responses_keep_no_copy_of_their_prompts_state(kernel, rates):
    pack = build_pack([Sample(prompt=[5, 6], response=[first, 1]) for first in range(12)], share=True)

    def run(gpu):
        device = select_device("cuda")
        kernels, lineage = choose_kernels(device.place), Lineage(pack, device)
        heads = [torch.randn(14, 1, 128, dtype=torch.bfloat16) for _ in range(3)]
        operands = [device.take(one).requires_grad_() for one in (*heads, *-torch.rand(rates, 14, 1))]
        before = gpu.memory.allocated
        output = tree_scan(getattr(kernels, kernel), operands, lineage, kernels.layers)
        assert output.requires_grad
        return (gpu.memory.allocated - before) / (4 * 128 * 128)

    assert on_pretend_gpus(1, run)[0] < 3  # the prompt's state, and one of zeros
