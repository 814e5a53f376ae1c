"""The one place that chooses between CPU and CUDA, and the kernels and backend that follow from the choice."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl

from megatron_rl.errors import InputError
from megatron_rl.kernels.cpu_attention import blockwise_cpu_attention
from megatron_rl.kernels.layer_passes import TORCH_LAYER_PASSES, LayerPasses
from megatron_rl.kernels.passes import TORCH_PASSES, Passes
from megatron_rl.kernels.varlen_attention import varlen_attention


@dataclass(frozen=True)
class Device:
    """Attributes:
    backend: Of `torch.distributed`.
    head_dtype: What the output head's operands are cast to, or None to leave them. Its products are fp32 either way.
    """

    place: torch.device
    backend: str
    attention: Callable[..., Tensor]
    head_dtype: torch.dtype | None
    head_passes: Passes
    layer_passes: LayerPasses

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed torch's generators for the length of a block, and then put them back."""
        on_gpu = self.place.type == "cuda"
        with torch.random.fork_rng([self.place] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            yield

    def synchronize(self) -> None:
        if self.place.type == "cuda":
            torch.cuda.synchronize(self.place)


def resolve(option: str, *, has_gpu: bool) -> str:
    """Turn the `device` option into `cpu` or `cuda`."""
    if option == "cuda" and not has_gpu:
        raise InputError("device='cuda', but no GPU is visible. Use device='cpu' or 'auto'.")
    return "cuda" if has_gpu and option != "cpu" else "cpu"


def select_device(option: str) -> Device:
    if resolve(option, has_gpu=torch.cuda.is_available()) == "cpu":
        place = torch.device("cpu")
        return Device(place, "gloo", blockwise_cpu_attention, torch.float32, TORCH_PASSES, TORCH_LAYER_PASSES)
    # torch brings Triton only where it is built for CUDA.
    from megatron_rl.kernels.fused import TRITON_LAYER_PASSES
    from megatron_rl.kernels.triton_passes import TRITON_PASSES

    # Megatron orders its overlapped collectives on this assumption. CUDA reads it once, when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as SGLang does: the two ends of a weight sync must agree
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    place, attention = torch.device("cuda", index), partial(varlen_attention, passes=TRITON_LAYER_PASSES)
    _use_flash_attention_3(place)
    return Device(place, "nccl", attention, None, TRITON_PASSES, TRITON_LAYER_PASSES)


def _use_flash_attention_3(gpu: torch.device) -> None:
    """It runs only on Hopper. torch swaps its flash operators for the whole process, so a user's own choice stays."""
    on_hopper = torch.cuda.get_device_capability(gpu)[0] == 9
    if on_hopper and find_spec("flash_attn_interface") and current_flash_attention_impl() is None:
        try:
            activate_flash_attention_impl("FA3")
        except (ImportError, OSError, RuntimeError) as error:
            raise InputError(
                f"FlashAttention-3 is installed, but torch {torch.__version__} cannot use it: {error}. Build a current "
                "release for this torch, or run `pip uninstall flash-attn-3` to use FlashAttention-2."
            ) from error
