"""The one place that chooses between the CPU and CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from megatron_rl.errors import InputError


@dataclass(frozen=True)
class Device:
    place: torch.device

    @property
    def collectives(self) -> str:
        """The backend of `torch.distributed`."""
        return "nccl" if self.place.type == "cuda" else "gloo"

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

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Bring a host tensor here, without making the host wait."""
        return tensor.to(self.place, non_blocking=True)


def resolve(option: str, *, has_gpu: bool) -> str:
    """Turn the `device` option into `cpu` or `cuda`."""
    if option == "cuda" and not has_gpu:
        raise InputError("device='cuda', but no GPU is visible. Use device='cpu' or 'auto'.")
    return "cuda" if has_gpu and option != "cpu" else "cpu"


def select_device(option: str, **cuda_environment: str) -> Device:
    """CUDA reads `cuda_environment` once, when it starts. A variable that the user has set stays."""
    if resolve(option, has_gpu=torch.cuda.is_available()) == "cpu":
        return Device(torch.device("cpu"))
    # The two ends of a weight sync must agree on NCCL's memory, and this is SGLang's choice.
    for name, value in {"NCCL_CUMEM_ENABLE": "0", **cuda_environment}.items():
        os.environ.setdefault(name, value)
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    return Device(torch.device("cuda", index))
