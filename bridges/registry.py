"""Find a model's family from its config.json, refusing by name whatever is not implemented."""

from pathlib import Path
from typing import Any, TypeVar

from megatron_rl.bridges.architectures import check_architecture, check_head
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.checkpoint import locate, quantization, read_json
from megatron_rl.bridges.deepseek_v3 import DeepSeekV3
from megatron_rl.bridges.deepseek_v32 import DeepSeekV32
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.gemma3 import Gemma3, Gemma3Text
from megatron_rl.bridges.gemma4 import Gemma4, Gemma4Text
from megatron_rl.bridges.glm4_moe import GLM4MoE
from megatron_rl.bridges.glm4_moe_lite import GLM4MoELite
from megatron_rl.bridges.glm_moe_dsa import GLMMoEDSA
from megatron_rl.bridges.gpt_oss import GptOss
from megatron_rl.bridges.granite_moe import GraniteMoE
from megatron_rl.bridges.kimi import KimiK2, KimiK25
from megatron_rl.bridges.llama import Llama
from megatron_rl.bridges.minimax_m2 import MiniMaxM2
from megatron_rl.bridges.mistral import Mistral
from megatron_rl.bridges.mixtral import Mixtral
from megatron_rl.bridges.nemotron_h import NemotronH
from megatron_rl.bridges.qwen import Qwen2, Qwen3
from megatron_rl.bridges.qwen3_5 import Qwen35, Qwen35MoE, Qwen35MoEText, Qwen35Text
from megatron_rl.bridges.qwen3_next import Qwen3Next
from megatron_rl.bridges.qwen_moe import Qwen2MoE, Qwen3MoE
from megatron_rl.bridges.rope import ROPE_TYPES, rope_parameters
from megatron_rl.errors import InputError

# The tests compare these with transformers. A worker does that for any other when it loads one.
SHIPPED = (
    *(Llama, Mistral, Mixtral, GraniteMoE, GptOss, MiniMaxM2, NemotronH, Gemma3, Gemma3Text, Gemma4, Gemma4Text),
    *(Qwen2, Qwen2MoE, Qwen3, Qwen3MoE, Qwen3Next, Qwen35, Qwen35Text, Qwen35MoE, Qwen35MoEText),
    *(DeepSeekV3, DeepSeekV32, KimiK2, KimiK25, GLM4MoE, GLM4MoELite, GLMMoEDSA),
)
FAMILIES: dict[str, type[Family]] = {family.model_type: family for family in SHIPPED}
_USE_FSDP = "With `backend: fsdp`, any model that transformers has is trained as it is."
FamilyType = TypeVar("FamilyType", bound=type[Family])


def register_family(family: FamilyType) -> FamilyType:
    """A class decorator that adds a family, or replaces the one of its `model_type`. Use it before a worker starts."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise InputError(f"register_family needs a subclass of Family, not {family!r}.")
    if missing := [name for name in ("model_type", "architecture") if not hasattr(family, name)]:
        raise InputError(f"{family.__name__} must set {' and '.join(missing)}, as in the model's config.json.")
    FAMILIES[family.model_type] = family
    return family


def read_config(folder: Path) -> Any:
    """Return transformers' config of any model that it or a family knows. No code of the folder is run."""
    return FAMILIES.get(str(read_json(folder / "config.json").get("model_type")), Family).read_config(folder)


def read_family(path: str, head: str = "lm", backend: str = "megatron") -> Family:
    """Read config.json, and nothing else, from a folder or a hub name. `fsdp` needs no registered family."""
    folder = locate(path, ["config.json"])
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        raise InputError(
            f"{path} holds only an adapter. Give its base model as the path and this folder as lora, or for a critic "
            "or a teacher merge the two with peft's merge_and_unload."
        )
    model_type = read_json(folder / "config.json").get("model_type")
    if backend == "fsdp":
        return _read_any(path, folder, model_type, head)
    if model_type not in FAMILIES:
        raise InputError(
            f"{path} has model_type={model_type!r}, which is not supported. Supported: {list(FAMILIES)}. "
            f"megatron_rl.bridges.register_family adds others. {_USE_FSDP}"
        )
    quantization(folder)
    family = FAMILIES[model_type](read_config(folder))

    check_architecture(family, path, head)
    ropes = list(rope_parameters(family).values()) or [{"rope_type": "default"}]
    problems = dict.fromkeys(
        f"{name}={options.get(name)!r} is not supported (supported: {', '.join(map(repr, values))})."
        for options in (family.options | rope for rope in ropes)
        for name, values in {"rope_type": ROPE_TYPES, **family.supported()}.items()
        if options.get(name) not in values
    )
    if problems:
        raise InputError(f"In the config.json of {path}: {' '.join(problems)} {_USE_FSDP}")
    if [spec.mlp == "experts" for spec in family.layer_specs] != list(family.sparse_layers):
        raise InputError(f"{type(family).__name__}.layer() and sparse_layers disagree on which layers have experts.")
    return family


def _read_any(path: str, folder: Path, model_type: object, head: str) -> AutoFamily:
    import transformers

    if not isinstance(model_type, str) or not (
        model_type in transformers.CONFIG_MAPPING or model_type == KimiK2.model_type
    ):
        raise InputError(
            f"{path} has model_type={model_type!r}, which transformers {transformers.__version__} does not have. "
            "A newer release may have it. The code in a model's own repository is never run."
        )
    quantization(folder)
    family = AutoFamily(read_config(folder))
    check_head(family, path, head)
    return family
