"""The FSDP backend's whole gradient on two ranks, against transformers' eager code on one sample at a time."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from megatron_rl import MegatronWorker, Sample
from megatron_rl.kernels import grouped, sets
from megatron_rl.losses import GRPOLoss
from tests.support import architectures, reference
from tests.support.ranks import on_ranks
from tests.support.workers import sharded, step_gradient, train_once, weights

SAMPLES = architectures.forked_samples()
QUICK = ["gemma3_text", "gpt_oss", "qwen3_5_text", "nemotron_h", "bloom"]
SLOW = ["gemma3", "qwen3_5", "gemma2", "qwen3_5_moe_text", "mamba2", "llama4_text", "gpt2", "granite", "deepseek_v3"]
SLOW += ["gemma4_text"]
BEYOND_CI = ["qwen3_next", "lfm2", "falcon", "mpt", "phi", "opt", "apertus", "llama", "mistral", "olmo2", "olmo3"]
BEYOND_CI += ["olmoe", "phi3", "phimoe", "cohere2", "smollm3", "gpt_neox", "starcoder2", "glm4", "minimax_m2"]
IN_ROWS = {"bloom", "mpt", "llama4_text"}


def _marked(name):
    return pytest.param(name, marks=[pytest.mark.slow, *[pytest.mark.large] * (name in BEYOND_CI)])


@pytest.mark.parametrize("name", [*QUICK, *map(_marked, SLOW + BEYOND_CI)])
def test_gradients_match_transformers(architecture, name):
    """With one sample, the second rank has only filler."""
    path, batches = architecture(name), {"none": SAMPLES, "full": SAMPLES[:1]}

    def run():
        found = []
        for recompute, samples in batches.items():
            with warnings.catch_warnings(record=True) as said:
                worker = MegatronWorker(sharded(path, model={"recompute": recompute}))
            with worker:
                start = weights(worker)
                found.append(step_gradient(worker, lambda: worker.train_step(samples, GRPOLoss())))  # noqa: B023
        return start, found, [str(one.message) for one in said]

    start, found, said = on_ranks(2, run)[0]
    torch.testing.assert_close(start, load_file(f"{path}/model.safetensors"), rtol=0, atol=0)
    for samples, (metrics, gradient) in zip(batches.values(), found, strict=True):
        wanted = architectures.gradient(architectures.load(path), samples)
        print(name, architectures.assert_whole_close(gradient, wanted))
        assert metrics["grad_norm"] == pytest.approx(reference.norm(wanted), rel=1e-5)
    assert any("padded row" in message for message in said) == (name in IN_ROWS)
    unshared = sum(len(sample.prompt) + len(sample.response) - 1 for sample in SAMPLES)
    assert (found[0][0]["tokens/computed"] < 0.7 * unshared) == (name not in IN_ROWS)


@pytest.mark.parametrize(("name", "recompute"), [("gpt_oss", "full"), ("olmoe", "none")])
def test_an_idle_expert_gets_no_gradient_where_the_kernel_leaves_it_unwritten(
    architecture, monkeypatch, name, recompute
):
    """As torch's does on Blackwell. The one token goes to two of four experts."""
    path, samples, real = architecture(name), [Sample(prompt=[5], response=[7], advantages=1.0)], F.grouped_mm
    wanted, idle_counts = architectures.gradient(architectures.load(path), samples), []

    def leaves_it_unwritten(tokens, matrices, offs):
        matrices, idle = matrices.view_as(matrices), offs.diff(prepend=offs.new_zeros(1)) == 0
        if matrices.requires_grad:
            idle_counts.append(int(idle.sum()))
            matrices.register_hook(lambda grad: grad.masked_fill(idle[:, None, None], 1.0))
        return real(tokens, matrices, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", leaves_it_unwritten)
    on_blackwell = sets.CPU_KERNELS._replace(grouped_linear=partial(grouped.grouped_linear, clear_idle=True))
    monkeypatch.setattr(sets, "CPU_KERNELS", on_blackwell)
    _, found = train_once(sharded(path, 1, model={"recompute": recompute}), samples, GRPOLoss())
    assert set(idle_counts) == {2}
    architectures.assert_whole_close(found, wanted)
