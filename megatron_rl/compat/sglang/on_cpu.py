"""Let unmodified SGLang 1.0.1 run on a CPU, without its compiled kernels.

Its HTTP layer, scheduler, prefix cache, models and weight loaders are its own. This patches torch and fakes modules,
which is why the server has an environment and a process of its own.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import multiprocessing
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The user's own flags come after these, and so win.
_FLAGS = ["--attention-backend", "intel_amx", "--lora-backend", "torch_native", "--grammar-backend", "none"]
_FLAGS += ["--dtype", "float32", "--max-total-tokens", "8192", "--sleep-on-idle"]
# With overlap, the prefix cache would need a GPU's snapshots of the states. Their pool would take most of the memory.
_RECURRENT_FLAGS = ["--disable-overlap-schedule", "--max-mamba-cache-size", "64"]
# SGLang imports every model that it ships, which is slow, and some of them need the kernels.
_MODELS = {"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "granitemoe", "glm4_moe"}
_MODELS |= {"olmo2"}
_LATENT = ["latent_rope"]
_DELTA_NET = ["convolution", "delta_net"]
# By the start of a `model_type`: its further files among SGLang's models, and among our stand-ins.
_NEEDS = {
    "deepseek_v": (["deepseek_v2"], _LATENT),
    "kimi_k2": (["deepseek_v2", "kimi_k25"], _LATENT),
    "glm4_moe_lite": (["glm4_moe_lite"], _LATENT),
    "qwen3_5": (["qwen3_5", "qwen3_5_text"], _DELTA_NET),
    "qwen3_next": (["qwen3_next"], _DELTA_NET),
    "qwen2_moe": ([], ["delta_net"]),  # for the gate of its shared expert
    "gpt_oss": (["gpt_oss"], []),
    "minimax_m2": (["minimax_m2"], ["wide_norm"]),
    "gemma3": (["gemma3_causal", "gemma3_mm"], []),
    "gemma4": (["gemma4_causal", "gemma4_mm"], ["gemma"]),
    "nemotron_h": (["nemotron_h"], [*_DELTA_NET, "mamba", "ungated_experts"]),
}
_SPARSE = ("deepseek_v32", "glm_moe_dsa")
# Imported at start-up, and never used by a text model on a CPU.
_ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class _Placeholder(type):
    def __getattr__(cls, name: str) -> type:
        return _placeholder(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"{cls.__name__} is not available on a CPU.")


def _placeholder(owner: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Placeholder(f"{owner}.{name}", (), {})


class _AbsentModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *details: Any, **more: Any) -> importlib.machinery.ModuleSpec | None:
        is_absent = name in _ABSENT or name.partition(".")[0] in _ABSENT
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _placeholder(module.__name__, name)


def prepare(arguments: list[str], model_type: str, ranks: int, *, is_exact: bool) -> list[str]:
    """Patch this process, and return the server's arguments."""
    if (package := importlib.util.find_spec("sglang")) is None:
        raise SystemExit(f"{sys.executable} has no SGLang. `make install-sglang` makes an environment that has.")
    own_models, stand_ins = _needs(model_type)
    models = (Path(str(package.origin)).parent / "srt" / "models").glob("*.py")
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    for name, value in {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * ranks),  # otherwise each rank wants a NUMA node of its own
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join({file.stem for file in models} - _MODELS - set(own_models)),
        "SGLANG_MAMBA_CONV_DTYPE": "float32",  # otherwise bf16, whatever the model's dtype
        "SGLANG_NCCL_SO_PATH": os.devnull,  # several ranks would use the NCCL of a torch for CUDA, if it could load
        "TORCHDYNAMO_DISABLE": "1",
    }.items():
        os.environ.setdefault(name, value)

    import transformers.utils.import_utils

    transformers.utils.import_utils.is_torchvision_available()  # it remembers the true answer
    sys.meta_path.insert(0, _AbsentModules())
    _without_accelerator()
    _without_pinned_memory()
    for name in ["attention", "collectives", *stand_ins, "own_experts", "block_fp8"]:
        importlib.import_module(f"{__package__}.stand_ins.{name}").install()
    # Forked children inherit these patches, and need not import everything again. Only CUDA needs them spawned.
    multiprocessing.set_start_method("fork", force=True)
    vars(multiprocessing)["set_start_method"] = lambda *args, **kwargs: None
    flags = [*_FLAGS, *(_RECURRENT_FLAGS if "convolution" in stand_ins else [])]
    # True On-Policy mode replaces torch_native. A processor of images would need torchvision.
    flags += ["--attention-backend", "torch_native"] if is_exact else ["--disable-multimodal"]
    return [*flags, *arguments]


def _needs(model_type: str) -> tuple[list[str], list[str]]:
    if model_type in _SPARSE:
        raise SystemExit(
            f"SGLang cannot serve a {model_type} on a CPU: its sparse attention and its FP8 indexer have only GPU "
            "kernels. Use a GPU, or the embedded engine."
        )
    return next((needs for start, needs in _NEEDS.items() if model_type.startswith(start)), ([], []))


def _without_accelerator() -> None:
    """Releasing memory synchronizes torch's default device, which in a build for CUDA is the GPU, present or not."""
    import torch

    module_of = torch.get_device_module
    vars(torch)["get_device_module"] = lambda device=None: module_of("cpu" if device is None else device)


def _without_pinned_memory() -> None:
    """The record of routes and the LoRA code ask for page-locked memory, which needs CUDA."""
    import torch

    def unpinned(make: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.empty(dims, dtype=dtype)
    if "--enable-lora" in sys.argv:
        for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "zeros_like"):
            setattr(torch, name, unpinned(getattr(torch, name)))
        torch.Tensor.pin_memory = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
