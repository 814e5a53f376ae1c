"""True On-Policy mode's kernels for a CPU, and the parts that both devices share."""

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from benchmarks.gpu_check.exact_kernels import SMALL, findings, random_maker, sequences_of
from megatron_rl.kernels.exact.experts import choose_experts
from megatron_rl.kernels.exact.grid import _OUTPUT_BLOCK
from megatron_rl.kernels.exact.grid import GRID_KERNELS as KERNELS
from megatron_rl.kernels.exact.interface import Split
from megatron_rl.kernels.exact.logprobs import log_softmax
from megatron_rl.kernels.exact.rope import rope_frequencies
from tests.support.ranks import on_ranks

# Half a unit in the last place is 4e-3 in bf16, and an expert rounds three times.
TOLERANCES = {"float32": 2e-6, "bfloat16": 6e-3}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_no_bit_depends_on_the_batch_or_the_pool_and_every_kernel_is_close_to_fp64(dtype):
    found = findings(KERNELS, SMALL, random_maker("cpu", dtype), tp=False)
    assert {name: one for name, one in found.items() if one.unequal or not one.error < TOLERANCES[dtype]} == {}


def test_a_sum_has_no_rounding_error_even_in_the_worst_order():
    """Small terms that float64 would lose beside the large ones, which then cancel."""
    small, large = torch.rand(2, 64, 512, generator=torch.Generator().manual_seed(0))
    rows, weight = torch.cat([large, small * 1e-5, -large], 1), torch.cat([large, small * 1e-5, large], 1)
    order = torch.arange(1536).roll(512)

    def is_invariant(product):
        return torch.equal(product(rows, weight), product(rows[:, order], weight[:, order]))

    assert is_invariant(KERNELS.linear)
    assert not is_invariant(lambda left, right: (left.double() @ right.double().T).float())


def test_an_outlier_costs_the_other_activations_little_precision():
    """A trained model has a few activations a thousand times the rest."""
    rows, weight = random_maker("cpu", "float32")(2, 16, 1024)
    rows[:, 0], weight[:, 0] = 1000, 0
    wanted = rows.double() @ weight.double().T
    assert (KERNELS.linear(rows, weight) - wanted).norm() < 2e-6 * wanted.norm()


def test_a_product_of_several_blocks_has_the_same_bits_in_parts_and_on_two_ranks():
    make, outputs = random_maker("cpu", "float32"), 2 * _OUTPUT_BLOCK + 5
    rows, weight, bias = make(6, 32), make(outputs, 32), make(outputs)

    def on_a_rank():
        halves = [one.chunk(2, 1)[dist.get_rank()] for one in (rows, weight)]
        return KERNELS.linear(*halves, bias, split=Split(dist.group.WORLD, scatter=True))

    whole, wanted = KERNELS.linear(rows, weight, bias), rows.double() @ weight.double().T + bias
    assert (whole - wanted).norm() < 2e-6 * wanted.norm()
    parts = [KERNELS.linear(rows, *part) for part in zip(weight.split(100), bias.split(100), strict=True)]
    assert torch.equal(torch.cat(parts, 1), whole)
    assert torch.equal(torch.cat(on_ranks(2, on_a_rank)), whole)


def test_a_certain_token_gets_no_logprob_above_zero():
    [[certain, other]] = log_softmax(KERNELS, torch.tensor([[200.0, 0.0]])).tolist()
    assert -1e-12 < certain <= 0
    assert other == -200


def test_of_equal_scores_the_lower_experts_win():
    assert choose_experts(torch.tensor([[0.0] * 40 + [1.0]]), 3).tolist() == [[40, 0, 1]]


def test_a_sequence_whose_sums_could_round_is_refused():
    heads, rows = torch.ones(1, 1, 8), torch.zeros(KERNELS.longest + 1, dtype=torch.long)
    with pytest.raises(ValueError, match="1048576 tokens at most"):
        KERNELS.attention(heads, heads, heads, sequences_of([1], [rows]), 1.0)


@pytest.mark.parametrize(("width", "factor"), [(128, 8.0), (64, 32.0)], ids=["llama-3.1", "llama-3.2"])
def test_llama_3s_frequencies_are_those_of_transformers(width, factor):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": factor, "original_max_position_embeddings": 8192}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(head_dim=width, rope_parameters=rope, max_position_embeddings=131072)
    torch.testing.assert_close(rope_frequencies(rope, width), LlamaRotaryEmbedding(config).inv_freq, rtol=1e-6, atol=0)
