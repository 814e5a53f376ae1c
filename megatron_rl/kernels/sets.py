"""The kernels that one worker runs. It chooses a set when it starts, and no kernel tests the device itself."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl

from megatron_rl.errors import InputError
from megatron_rl.kernels.convolution import TORCH_CONVOLUTION, ConvolutionPasses
from megatron_rl.kernels.cpu_attention import blockwise_cpu_attention
from megatron_rl.kernels.delta_rule import DeltaRule, delta_rule, fla_delta_rule
from megatron_rl.kernels.exact.choice import choose_exact_kernels
from megatron_rl.kernels.exact.interface import ExactKernels
from megatron_rl.kernels.exact_attention import exact_attention
from megatron_rl.kernels.exact_layers import exact_passes
from megatron_rl.kernels.grouped import grouped_linear
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES, LayerPasses
from megatron_rl.kernels.passes import TORCH_PASSES, Passes
from megatron_rl.kernels.products import add_product, add_upcast_product
from megatron_rl.kernels.sparse_attention import TORCH_SPARSE, SparseKernels, cuda_sparse
from megatron_rl.kernels.state_space import FlashPasses, StateSpace, chunked_state_space
from megatron_rl.kernels.varlen_attention import varlen_attention


class KernelSet(NamedTuple):
    """Attributes:
    attention: Takes the query, the key, the value, the pack's spans and the scale.
    layers: The norm, RoPE, SwiGLU and the sums over a token's experts.
    add_product: The fp32 product of the head, of the routers and of the linear layers' weight gradients.
    head_dtype: What the head's operands are cast to, or None to leave them. Its products are fp32 either way.
    shares_prefixes: Whether `attention` takes spans with prefixes. If not, the planner shares none.
    enough_tokens: What a micro-batch should have on average, at most. On a CPU each page of activations costs a fault,
        and the next micro-batch can use many of them again.
    exact: In True On-Policy mode, the forward kernels that the rollout engine runs too. `attention` and `layers` then
        call them, and so must every product of a forward pass.
    convolution: The short convolution of a recurrent layer.
    delta_rule, state_space: The recurrences of Gated DeltaNet and of Mamba-2, for one level of the prefix tree.
    """

    attention: Callable[..., Tensor]
    layers: LayerPasses
    add_product: Callable[..., Tensor]
    grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor]
    head: Passes
    head_dtype: torch.dtype | None = None
    shares_prefixes: bool = True
    enough_tokens: float = math.inf
    exact: ExactKernels | None = None
    convolution: ConvolutionPasses = TORCH_CONVOLUTION
    delta_rule: DeltaRule = delta_rule
    sparse: SparseKernels = TORCH_SPARSE
    state_space: StateSpace = chunked_state_space


CPU_KERNELS = KernelSet(
    blockwise_cpu_attention,
    TORCH_LAYER_PASSES,
    add_upcast_product,
    grouped_linear,
    TORCH_PASSES,
    torch.float32,
    enough_tokens=2048,
)


def choose_kernels(place: torch.device, *, true_on_policy: bool = False) -> KernelSet:
    ordinary = _ordinary_kernels(place)
    if not true_on_policy:
        return ordinary
    exact = choose_exact_kernels(place)
    attention = partial(exact_attention, exact=exact, ordinary=ordinary.attention)
    return ordinary._replace(attention=attention, layers=exact_passes(exact, ordinary.layers), exact=exact)


def _ordinary_kernels(place: torch.device) -> KernelSet:
    if place.type == "cpu":
        return CPU_KERNELS
    # torch brings Triton only where it is built for CUDA.
    from megatron_rl.kernels.fused import TRITON_LAYER_PASSES
    from megatron_rl.kernels.fused.convolution import TRITON_CONVOLUTION
    from megatron_rl.kernels.triton_passes import TRITON_PASSES

    generation = torch.cuda.get_device_capability(place)[0]
    if generation == 9:
        _use_flash_attention_3()
    # On Blackwell, an expert without tokens may get stale memory as its gradient: pytorch/pytorch#172439.
    grouped = partial(grouped_linear, clear_idle=generation >= 10)
    attention = partial(varlen_attention, passes=TRITON_LAYER_PASSES)
    kernels = KernelSet(attention, TRITON_LAYER_PASSES, add_product, grouped, TRITON_PASSES)
    return kernels._replace(
        convolution=TRITON_CONVOLUTION,
        delta_rule=_except_in_fp32(fla_delta_rule, delta_rule),
        sparse=cuda_sparse(),
        state_space=_except_in_fp32(FlashPasses.apply, chunked_state_space),
    )


def _except_in_fp32(flash: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """flash-linear-attention would round fp32 operands to TF32, and a model in fp32 is there to be exact."""
    return lambda query, key, value, *rest: (twin if value.dtype == torch.float32 else flash)(query, key, value, *rest)


def _use_flash_attention_3() -> None:
    """It runs only on Hopper. torch swaps its flash operators for the whole process, so a user's own choice stays."""
    if find_spec("flash_attn_interface") and current_flash_attention_impl() is None:
        try:
            activate_flash_attention_impl("FA3")
        except (ImportError, OSError, RuntimeError) as error:
            raise InputError(
                f"FlashAttention-3 is installed, but torch {torch.__version__} cannot use it: {error}. Build a current "
                "release for this torch, or run `pip uninstall flash-attn-3` to use FlashAttention-2."
            ) from error
