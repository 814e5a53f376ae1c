"""What the recurrent layers need of the machine."""

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.specs.delta_net import DeltaNetSpec
from megatron_rl.bridges.specs.mamba import MambaSpec
from megatron_rl.device import Device
from megatron_rl.kernels.flash_linear import require_fla

_NAMES: dict[type, str] = {DeltaNetSpec: "Gated DeltaNet", MambaSpec: "Mamba"}


def check_recurrent_kernels(family: Family, device: Device) -> None:
    """Every rank checks for all the layers, so that a pipeline's stages fail together."""
    names = [_NAMES[kind] for spec in family.layer_specs if (kind := type(spec.attention)) in _NAMES]
    if names and device.place.type == "cuda":
        require_fla(names[0], device.place)
