"""flash-linear-attention (FLA), whose Triton kernels run the recurrent layers on CUDA. Other models do not need it."""

import importlib

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from megatron_rl.errors import InputError

_RELEASES = SpecifierSet(">=0.6.2,<0.7")
_INSTALL = "Run `pip install 'megatron-rl[fla]'`."
# On Hopper these compile a wrong gradient, and FLA would raise an error only in the first backward pass.
_FAULTY_TRITON = SpecifierSet(">=3.4,<3.7.1")


def require_fla(layers: str, place: torch.device, *, takes_tilelang: bool) -> None:
    """Refuse a GPU on which FLA cannot run the model's `layers`.

    Args:
        takes_tilelang: Whether FLA has a TileLang kernel for them in place of the one that Triton may miscompile.
    """
    needs = f"On CUDA, the model's {layers} layers need flash-linear-attention (fla-core{_RELEASES})"
    try:
        release = importlib.import_module("fla").__version__
        importlib.import_module("fla.ops")
    except (ImportError, AttributeError) as error:
        raise InputError(f"{needs}, which cannot be imported: {error}. {_INSTALL}") from error
    if Version(release) not in _RELEASES:
        raise InputError(f"{needs}, but {release} is installed. {_INSTALL}")
    triton = importlib.import_module("triton").__version__
    if torch.cuda.get_device_capability(place)[0] != 9 or Version(triton) not in _FAULTY_TRITON:
        return
    if not (takes_tilelang and importlib.import_module("fla.backends").TileLangBackend.can_use()):
        raise InputError(
            f"{needs}, whose gradients Triton {triton} miscompiles on Hopper GPUs. {_INSTALL} That brings a torch with "
            "Triton 3.7.1 or later." + " Or keep this torch, and install tilelang and nvcc." * takes_tilelang
        )
