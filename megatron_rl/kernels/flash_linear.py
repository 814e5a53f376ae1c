"""flash-linear-attention (FLA), whose Triton kernels run the recurrent layers on CUDA. Other models do not need it."""

import importlib

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from megatron_rl.errors import InputError

_RELEASES = SpecifierSet(">=0.6.2,<0.7")
_INSTALL = "Run `pip install 'megatron-rl[fla]'`."
# On Hopper these compile a wrong gradient of the decay. FLA then raises in the backward pass, unless it has TileLang.
_FAULTY_TRITON = SpecifierSet(">=3.4,<3.7.1")


def require_fla(layers: str, place: torch.device) -> None:
    """Refuse a GPU on which FLA cannot run the model's `layers`."""
    needs = f"On CUDA, the model's {layers} layers need flash-linear-attention (fla-core{_RELEASES})"
    try:
        release = importlib.import_module("fla").__version__
        importlib.import_module("fla.ops")
    except (ImportError, AttributeError) as error:
        raise InputError(f"{needs}, which cannot be imported: {error}. {_INSTALL}") from error
    if Version(release) not in _RELEASES:
        raise InputError(f"{needs}, but {release} is installed. {_INSTALL}")
    triton = importlib.import_module("triton").__version__
    is_faulty = torch.cuda.get_device_capability(place)[0] == 9 and Version(triton) in _FAULTY_TRITON
    if is_faulty and not importlib.import_module("fla.backends").TileLangBackend.is_available():
        raise InputError(
            f"{needs}, whose gradients Triton {triton} miscompiles on Hopper GPUs. Use a torch that brings Triton "
            "3.7.1 or later, or run `pip install tilelang` on a machine that has nvcc."
        )
