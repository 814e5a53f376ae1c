"""Whether a worker's options are implemented for a family's layers, worked out from its config alone."""

from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layout import check_layout
from megatron_rl.bridges.specs.mlp import MLPSpec
from megatron_rl.config import MoEConfig, WorkerConfig
from megatron_rl.errors import InputError


def check_options(config: WorkerConfig, family: Family) -> None:
    model = config.model
    if family.mlp_spec.needs_grouped_experts and config.moe.experts != "grouped":
        raise InputError(
            f"moe.experts={config.moe.experts!r} cannot compute the biased and clamped experts of this "
            f"{family.model_type} model. Use moe.experts='grouped'."
        )
    if not isinstance(family, AutoFamily) and (model.fp8 or model.layers == "transformer_engine"):
        option = f"model.fp8={model.fp8!r}" if model.fp8 else f"model.layers={model.layers!r}"
        if config.lora is not None or model.layers == "local":
            cause = "model.layers is 'local'" if config.lora is None else "LoRA needs the local layers"
            raise InputError(f"{option} needs Transformer Engine's layers, but {cause}.")
        specs = family.layer_specs
        obstacles = {
            "attention": not all(spec.attention.fits_transformer_engine for spec in specs),
            "MLP": family.mlp_spec != MLPSpec() or any(spec.mlp == "none" for spec in specs),
            "norms": any(spec.post_norms for spec in specs)
            or family.megatron_options().get("layernorm_zero_centered_gamma"),
        }
        if parts := [part for part, differs in obstacles.items() if differs]:
            raise InputError(
                f"{option} needs Transformer Engine's layers, which are not implemented for the {' and '.join(parts)} "
                f"of this {family.model_type} model. Remove the option."
            )


def teacher_config(student: WorkerConfig, family: Family) -> WorkerConfig:
    """Return the options of a teacher on the student's ranks, or refuse a teacher that cannot run there."""
    dense = {} if family.experts else {"ep": 1, "etp": 1}
    check_layout(student.parallel.model_copy(update=dense), family)
    moe = student.moe if family.experts else MoEConfig()
    config = student.model_copy(update={"moe": moe, "true_on_policy": False})  # no rollout engine runs the teacher
    check_options(config, family)
    return config
