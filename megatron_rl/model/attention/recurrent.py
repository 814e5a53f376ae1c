"""What the recurrent layers need of the machine."""

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.specs.delta_net import DeltaNetSpec
from megatron_rl.bridges.specs.mamba import MambaSpec
from megatron_rl.device import Device
from megatron_rl.kernels.flash_linear import require_fla

_NAMES: dict[type, str] = {DeltaNetSpec: "Gated DeltaNet", MambaSpec: "Mamba"}


def check_recurrent_kernels(family: Family, device: Device) -> None:
    """Every rank checks for all the layers, so that a pipeline's stages fail together."""
    kinds = {type(spec.attention) for spec in family.layer_specs}
    for kind, name in _NAMES.items():
        if kind in kinds and device.place.type == "cuda":
            require_fla(name, device.place, takes_tilelang=kind is DeltaNetSpec)
