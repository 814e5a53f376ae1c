"""Sparse attention on the GPU: its bf16 gradient, its memory, and that the host never waits."""

import functools
from unittest import mock

import pytest
import torch
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as modeling

from benchmarks.gpu_check import families
from benchmarks.gpu_check.__main__ import MODEL
from megatron_rl import Sample
from megatron_rl.kernels import sparse_attention
from tests.support import recent
from tests.support.attention import fan
from tests.support.pretend_gpu.launch import on_pretend_gpus


def all_scores_tie(model):
    for name, parameter in model.named_parameters():
        if name.endswith("weights_proj.weight"):
            parameter.zero_()


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"tp": 2, "cp": 2, "ep": 2}, marks=pytest.mark.large)], ids=["single", "tp2-cp2-ep2"]
)
def test_bf16_gradients_match_transformers_where_rounding_cannot_change_the_choice(tmp_path, layout):
    case = recent.cases()["glm-dsa"]
    options = case.config()
    options.index_topk = 4
    with mock.patch.object(recent, "cases", return_value={"glm-dsa": recent.Case(lambda: options, all_scores_tie)}):
        path = recent.save_case(tmp_path, "glm-dsa")

    def run(gpu):
        modeling.select_topk_indices = functools.partial(modeling.select_topk_indices, deterministic=True)
        families._SAMPLES = [Sample(prompt=[5, 9, 2], response=[at, 7, 3 * at, 4]) for at in range(2, 7)]
        ours, _ = families.family_errors("glm-dsa", path, "cuda", "bfloat16", parallel=layout)
        assert gpu.ran["_priorities"]
        assert not [line for line in gpu.waits if "sparse" in str(line) or "latent" in str(line)]
        return ours

    assert on_pretend_gpus(4 if layout else 1, run)[0] <= MODEL["bfloat16"]


@pytest.mark.large
def test_memory_is_linear_in_the_tokens_and_the_host_never_waits():
    def peak(gpu, prompt):
        sparse_attention._SCORES = 128  # which both packs reach. The rank is a process of its own.
        kernels, (spans, tokens) = sparse_attention.cuda_sparse(), fan(prompt, 2, prompt // 2)
        shapes = (1, tokens, 4), (1, tokens, 2), (tokens, 6), (tokens, 1, 4), (tokens, 1), (tokens, 4)
        *inputs, query, weights, key = (torch.randn(shape).cuda() for shape in shapes)
        gpu.waits.clear()
        gpu.memory.peak = before = gpu.memory.allocated
        chosen = sparse_attention.choose_keys(query, weights, key, spans, 0, 4, kernels)
        output = sparse_attention.attend_to_chosen(*(one.requires_grad_() for one in inputs), chosen, 0.3, kernels)
        output.sum().backward()
        assert not gpu.waits
        assert all(gpu.ran[name] for name in ("_priorities", "_attend", "_attend_gradient"))
        return gpu.memory.peak - before

    [(short, long)] = on_pretend_gpus(1, lambda gpu: (peak(gpu, 12), peak(gpu, 48)))
    assert short < long <= 4.1 * short
