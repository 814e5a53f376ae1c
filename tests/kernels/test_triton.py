"""The head's Triton kernels against their torch twins: in Triton's interpreter, and compiled for sm_90."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megatron_rl.kernels.divergence import bucket_logprobs, exact_divergence
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.passes import TORCH_PASSES
from megatron_rl.kernels.sets import CPU_KERNELS
from tests.support.formulas import jsd
from tests.support.triton import compiling_for_sm_90, interpreter

pytest.importorskip("triton")

from megatron_rl.kernels import triton_passes

BETAS = (0, 0.1, 0.5, 1)
ROWS = 2 * triton_passes._BLOCK + 40  # of the weight on each rank
CASES = {
    "padded": {"vocab_size": 2 * ROWS - 50, "temperature": 0.7},
    "one-shard-all-padding": {"vocab_size": 37, "temperature": 1},
    "one-shard-of-one-column": {"vocab_size": ROWS + 1, "temperature": 0.7},
}


def head_results(passes, vocab_size, temperature, *, tokens=5):
    """Return each output of the head, with the gradients that it gives."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    group = dist.group.WORLD if dist.is_initialized() else None
    weight, other = (0.3 * random(2 * ROWS, 8) for _ in range(2))
    if group:
        weight, other = (whole.chunk(2)[group.rank()] for whole in (weight, other))
    hidden, teacher_hidden = random(tokens, 8).requires_grad_(), random(tokens, 8)
    ids = random(tokens, vocab_size).topk(3).indices
    options = {"vocab_size": vocab_size, "temperature": temperature, "chunk_tokens": 3, "group": group}
    head = Head(weight=weight.requires_grad_(), kernels=CPU_KERNELS._replace(head=passes), **options)
    logprobs, entropy = head.scores(hidden, ids)
    outputs = {
        "logprobs": head.logprobs(hidden, ids),
        "entropy": entropy,
        "both": logprobs + entropy[:, None],
        "buckets": bucket_logprobs(head, hidden, ids),
        **{f"beta={b}": exact_divergence(head, hidden, replace(head, weight=other), teacher_hidden, b) for b in BETAS},
    }
    return {
        name: (output.detach(), *torch.autograd.grad(output, (hidden, weight), random(*output.shape), True))
        for name, output in outputs.items()
    }


def errors(case):
    """Return each tensor's distance from the twin's, as a share of the twin's norm."""
    both = triton_passes.TRITON_PASSES, TORCH_PASSES
    found, wanted = (head_results(passes, **CASES[case]) for passes in both)
    return {
        (name, part): float((ours.double() - theirs).norm() / theirs.norm().clamp(min=1e-30))
        for name in wanted
        for part, ours, theirs in zip(("value", "hidden", "weight"), found[name], wanted[name], strict=True)
    }


def sharp_errors():
    """At temperature 0.1, return how far the kernels and their twins are from the formulas in fp64."""
    generator = torch.Generator().manual_seed(0)
    (hidden, taught), (weight, other) = (torch.randn(2, rows, 8, generator=generator) for rows in (5, ROWS))
    inputs, other = (hidden.requires_grad_(), (0.3 * weight).requires_grad_()), 0.3 * other
    ids = torch.arange(5)[:, None]

    def with_gradients(outputs):
        return [part for x in outputs for part in (x.detach(), *torch.autograd.grad(x.sum(), inputs, None, True))]

    ours, theirs = ((x.double() @ w.double().T / 0.1).log_softmax(1) for x, w in (inputs, (taught, other)))
    formulas = ours.gather(1, ids), -(ours.exp() * ours).sum(1), *(jsd(ours, theirs, b, None) for b in BETAS)
    wanted, distances = with_gradients(formulas), []
    for passes in (triton_passes.TRITON_PASSES, TORCH_PASSES):
        head = Head(
            weight=inputs[1],
            vocab_size=ROWS,
            temperature=0.1,
            chunk_tokens=3,
            kernels=CPU_KERNELS._replace(head=passes),
        )
        divergences = (exact_divergence(head, hidden, replace(head, weight=other), taught, b) for b in BETAS)
        found = with_gradients([*head.scores(hidden, ids), *divergences])
        distances.append([float((x - y).norm() / y.norm()) for x, y in zip(found, wanted, strict=True)])
    return distances


def join(store, rank):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)


@pytest.fixture(scope="module")
def interpreters(tmp_path_factory):
    """Two new processes, each with half of the vocabulary."""
    store = tmp_path_factory.mktemp("ranks") / "store"
    with ExitStack() as stack:
        pools = [stack.enter_context(interpreter()) for _ in range(2)]
        for joined in [pool.apply_async(join, (store, rank)) for rank, pool in enumerate(pools)]:
            joined.get(120)
        yield pools


@pytest.mark.parametrize("case", CASES)
def test_interpreted_kernels_match_their_twins(interpreters, case):
    for result in [pool.apply_async(errors, (case,)) for pool in interpreters]:
        assert {name: error for name, error in result.get(120).items() if not error < 1e-5} == {}


def test_on_sharp_distributions_the_kernels_round_no_worse_than_their_twins(interpreters):
    """Some gradients are then small differences of large terms, so two fp32 results do not agree with each other."""
    for ours, twins in zip(*interpreters[0].apply_async(sharp_errors).get(120), strict=True):
        assert ours < max(1e-5, 2 * twins)


def test_every_variant_compiles_for_sm_90_and_a_new_number_of_tokens_compiles_nothing(tmp_path):
    with compiling_for_sm_90(tmp_path) as variants:
        for tokens in (1, 16):
            head_results(triton_passes.TRITON_PASSES, **CASES["padded"], tokens=tokens)
            assert len(variants) == 8
    assert all(variant.asm["cubin"] for variant in variants.values())
