"""Measure the peak memory of the output head's forward and backward passes beside stock Megatron's, on the CPU in fp32.

Stock is Megatron's output layer and its vocab-parallel cross entropy, which overwrites the logits and makes no copy of
them. Each side runs in a fresh process. The peak leaves out what both hold beforehand: the hidden states, the weight,
and its gradient buffer. The default sizes are Qwen2.5-0.5B's.
"""

import argparse
import os
import tempfile

import torch
from torch import Tensor

from benchmarks.isolated import in_fresh_process, peak_bytes, reset_peak
from megatron_rl.config import PackingConfig, ParallelConfig
from megatron_rl.device import select_device
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.sets import CPU_KERNELS

TOLERANCE = 1e-4
MOST_OF_STOCK = 0.1


def make_inputs(sizes: argparse.Namespace) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the hidden states, the weight, the trained ids, and each log-prob's factor in the loss."""
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.empty(sizes.vocabulary, sizes.width).uniform_(-0.1, 0.1))
    weight.main_grad = torch.zeros_like(weight)
    hidden = torch.randn(sizes.tokens, sizes.width, requires_grad=True)
    return hidden, weight, torch.randint(sizes.vocabulary, (sizes.tokens,)), torch.randn(sizes.tokens)


def measure_ours(sizes: argparse.Namespace, results: str) -> int:
    hidden, weight, ids, factors = make_inputs(sizes)
    chunk_tokens = max(1, sizes.head_chunk_logits // sizes.vocabulary)
    head = Head(
        weight=weight,
        vocab_size=sizes.vocabulary,
        temperature=1,
        chunk_tokens=chunk_tokens,
        gradient_buffers={weight: weight.main_grad},
    )
    reset_peak()
    before = peak_bytes()
    logprobs = head.scores(hidden, ids[:, None])[0][:, 0]
    logprobs.backward(factors)
    peak = peak_bytes() - before
    torch.save((logprobs.detach(), hidden.grad, weight.main_grad), results)
    return peak


def measure_stock(sizes: argparse.Namespace, results: str) -> int:
    import megatron_rl.compat.megatron  # noqa: F401  # imports Megatron without its notices

    # isort: split
    from megatron.core import ModelParallelConfig
    from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy

    from megatron_rl.backend.megatron.topology import joined
    from megatron_rl.compat.scope import megatron_scope

    hidden, weight, ids, factors = make_inputs(sizes)
    device = select_device("cpu")
    with joined(ParallelConfig(), device, CPU_KERNELS), megatron_scope(device, CPU_KERNELS):
        # As GPTModel builds it for a weight that is tied to the embedding.
        options = {"init_method": None, "bias": False, "skip_weight_param_allocation": True}
        layer = ColumnParallelLinear(sizes.width, sizes.vocabulary, config=ModelParallelConfig(), **options)
        reset_peak()
        before = peak_bytes()
        logprobs = -vocab_parallel_cross_entropy(layer(hidden[:, None], weight=weight)[0], ids[:, None])[:, 0]
        logprobs.backward(factors)
        weight.main_grad.add_(weight.grad)  # as DDP's hook does
        peak = peak_bytes() - before
    torch.save((logprobs.detach(), hidden.grad, weight.main_grad), results)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--width", type=int, default=896)
    parser.add_argument("--head-chunk-logits", type=int, default=PackingConfig().chunk_logits("cpu"))
    sizes = parser.parse_args()
    if min(vars(sizes).values()) < 1:
        parser.error("Every size must be positive.")
    # Have glibc return freed tensors at once, so that resident memory follows what is alive.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"

    with tempfile.TemporaryDirectory() as folder:
        stock = in_fresh_process(measure_stock, sizes, f"{folder}/stock")
        ours = in_fresh_process(measure_ours, sizes, f"{folder}/ours")
        results = (torch.load(f"{folder}/{side}", mmap=True) for side in ("ours", "stock"))
        for name, found, wanted in zip(("log-probs", "hidden gradient", "weight gradient"), *results, strict=True):
            error = float(torch.dist(found, wanted) / wanted.norm())
            print(f"{name:16} differs from stock's by {error:.1e} of its norm")
            if not error <= TOLERANCE:
                raise SystemExit(f"That is more than {TOLERANCE:.0e}.")

    print(f"\nVocabulary {sizes.vocabulary:,}, width {sizes.width:,}, {sizes.tokens:,} trained tokens:")
    print(
        f"stock Megatron {stock / 2**20:7,.0f} MiB\nmegatron_rl    {ours / 2**20:7,.0f} MiB, {ours / stock:.1%} of it"
    )
    if ours > MOST_OF_STOCK * stock:
        raise SystemExit(f"That is more than {MOST_OF_STOCK:.0%}.")


if __name__ == "__main__":
    main()
