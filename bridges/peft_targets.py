"""Ask peft which matrices a LoRA config adapts, at what rank and scale, so that its options mean what they do there.

peft runs on a transformers model that has shapes and no weights. It treats a layer's experts as one target, and their
gate and up projections as one matrix.
"""

import copy
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.bridges.family import Family
from megatron_rl.bridges.peft_folder import MERGE_INSTEAD, find_adapter, read_arguments, read_tensors
from megatron_rl.bridges.places import meta_model
from megatron_rl.errors import InputError

_GATE = re.compile(r"(^|\.)(gate|router|router\.layer|router\.proj|shared_expert_gate)(\.weight)?$")
_FACTOR = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")


@dataclass(frozen=True)
class Target:
    """Attributes:
    key: What the names of its two factors start with, in an adapter's file.
    experts: How many share those two tensors, or 0. Their rows are consecutive in A, and their columns take turns in B.
    is_embedding: Then its `outputs` are the vocabulary, as the output layer's are. So our A is the transpose of peft's
        B, and our B that of peft's A.
    is_transposed: Whether transformers holds the matrix as `[inputs, outputs]`.
    """

    key: str
    rank: int
    scale: float
    inputs: int
    outputs: int
    experts: int
    is_embedding: bool = False
    is_transposed: bool = False

    @property
    def is_gate(self) -> bool:
        """Whether it is a router, or the gate of a shared expert."""
        return bool(_GATE.search(self.key))

    def shapes(self) -> dict[str, list[int]]:
        """Return the file's tensors that hold A and B."""
        if self.is_embedding:
            stem = f"{self.key}.lora_embedding"
            return {f"{stem}_B": [self.inputs, self.rank], f"{stem}_A": [self.rank, self.outputs]}
        width = self.rank * max(self.experts, 1)
        return {f"{self.key}.lora_A.weight": [width, self.inputs], f"{self.key}.lora_B.weight": [self.outputs, width]}


class PeftTargets:
    """Attributes:
    targets: By the name of the parameter in transformers' model, with the start that it has in a saved model.
    adapts_vocabulary: Whether the embedding or the output layer is a target.
    pad_id: The embedding's `padding_idx`.
    config: The `LoraConfig` to save, with which peft finds the same targets.
    folder: Where the saved adapter is, if there is one.
    """

    def __init__(self, lora: dict[str, Any] | str, family: Family) -> None:
        from peft import LoraConfig

        self.folder: Path | None = None
        if isinstance(lora, str):
            self.folder = find_adapter(lora)
            lora = read_arguments(self.folder)
        config = LoraConfig(**{key: value for key, value in lora.items() if value is not None})
        self._untrained = _untrained_modules(family)
        if self._untrained:
            config.exclude_modules = _either(self._untrained, config.exclude_modules)
        if lora.get("target_modules") == "all-linear" and family.hf.model_type == "nemotron_h":
            # peft refuses this projection of a Mamba layer, since a fused kernel in transformers bypasses its adapter.
            config.exclude_modules = _either(r".*\.out_proj", config.exclude_modules)
        self._model = _adapted(family, config)
        self.config = self._model.peft_config["default"]
        if lora.get("target_modules") == "all-linear":
            self._settle_all_linear(family, lora.get("target_parameters") or [])
            self._forget_excluded()
        if self.folder is None:
            self._refuse_unmatched(lora)
        self._refuse_trained_base()
        self._refuse_tied_factors()
        self.targets = {family.form.from_modules(name): target for name, target in _targets(self._model)}
        embedding = self._model.get_input_embeddings()
        self.adapts_vocabulary = any(
            hasattr(one, "base_layer") for one in (embedding, self._model.get_output_embeddings())
        )
        self.pad_id: int | None = getattr(embedding, "base_layer", embedding).padding_idx

    def _settle_all_linear(self, family: Family, named: list[str]) -> None:
        """A new adapter takes the experts, and only the gates that it names. A saved one takes those that it holds."""
        stacked = (name for name, one in self._model.named_parameters() if ".experts." in name and one.ndim == 3)
        if not (experts := {f"experts.{name.rpartition('.')[2]}" for name in stacked}):
            return
        held = {_FACTOR.sub("", key) for key in read_tensors(self.folder)} if self.folder else set()
        held |= {f"{key}.weight" for key in held}

        def is_kept(name: str) -> bool:
            return not _GATE.search(name) or name in named or any(key.endswith(name) for key in held)

        modules = set(filter(is_kept, self.config.target_modules or ()))
        parameters = set(filter(is_kept, self.config.target_parameters or ()))
        # peft finds the experts by itself in all families but Granite.
        if all(map(_GATE.search, parameters)) and (self.folder is None or any(".experts" in key for key in held)):
            parameters.update(experts)
        self.config.target_modules, self.config.target_parameters = modules, parameters
        self._model = _adapted(family, self.config)

    def _forget_excluded(self) -> None:
        """peft spells out `all-linear` with the excluded modules too, and a server reads only that list."""
        if isinstance(self.config.exclude_modules, str):
            paths = [path for path, module in self._model.named_modules() if hasattr(module, "base_layer")]
            names = self.config.target_modules or ()
            self.config.target_modules = {name for name in names if any(path.endswith(f".{name}") for path in paths)}

    def _refuse_trained_base(self) -> None:
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and ".lora_" not in name:
                option = "modules_to_save" if ".modules_to_save." in name else "bias"
                raise InputError(
                    f"LoRA with {option}={getattr(self.config, option)!r} is not supported, since it trains weights of "
                    f"the base. {MERGE_INSTEAD if self.folder else 'Leave it out.'}"
                )

    def _refuse_tied_factors(self) -> None:
        if getattr(self.config, "target_modules_to_tie", None):
            raise InputError(
                "LoRA with ensure_weight_tying=True is not supported, since the embedding and the output layer would "
                f"share their factors. {MERGE_INSTEAD if self.folder else 'Leave it out.'}"
            )

    def _refuse_unmatched(self, arguments: dict[str, Any]) -> None:
        """peft ignores a listed name that matches nothing, so long as another one matches."""
        named = (*self._model.named_modules(), *self._model.named_parameters())
        paths = [path.replace(".base_layer", "") for path, _ in named]
        paths = [path for path in paths if not (self._untrained and re.fullmatch(self._untrained, path))]
        but = " outside its untrained towers or indexers" if self._untrained else ""
        for option in ("target_modules", "target_parameters"):
            kept = getattr(self.config, option) or ()  # peft has replaced the names of unfused experts
            for name in arguments[option] if isinstance(arguments.get(option), list) else ():
                if name in kept and not any(path.endswith(f".{name}") for path in paths):
                    raise InputError(
                        f"lora.{option} has {name!r}, which matches nothing in this model{but}. Remove it."
                    )

    def load(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the saved factors, and the tensors that peft would load over the base's. It ignores all others."""
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

        if self.folder is None:
            return {}, {}
        tensors = read_tensors(self.folder)
        saved = {key: tensors.pop(key) for key in list(tensors) if ".lora_" in key}
        self._drop_untrained(saved)
        expected = {key: shape for target in self.targets.values() for key, shape in target.shapes().items()}
        if not saved.keys() <= expected.keys():  # before transformers 5, each expert had factors of its own
            try:
                saved = convert_peft_adapter_state_dict_for_transformers(self._model, self.config, saved)
            except (ValueError, RuntimeError) as error:
                raise InputError(f"peft cannot stack the experts' factors in {self.folder}: {error}") from error
        if saved and self.config.init_lora_weights:
            # Releases of peft differ on what a name matches. So a target that no layer has starts as a new one does.
            roles = set(map(_role, saved))
            expected = {key: shape for key, shape in expected.items() if _role(key) in roles}
        found = {key: list(tensor.shape) for key, tensor in saved.items()}
        for key in sorted(found.keys() | expected.keys()):
            if found.get(key) != expected.get(key):
                raise InputError(
                    f"In {self.folder}, {key} has shape {found.get(key)}, but the configs imply {expected.get(key)}."
                )
        return saved, {key: tensors[key] for key in self._model.state_dict() if key in tensors}

    def _drop_untrained(self, saved: dict[str, Tensor]) -> None:
        """Training on text leaves the B factors of a tower at zero, so an adapter is the same without them."""
        for key in [key for key in saved if self._untrained and re.fullmatch(self._untrained, key)]:
            if saved.pop(key).any() and ".lora_A." not in key:
                raise InputError(
                    f"In {self.folder}, {key} adapts a tower or an indexer, which is not trained here. {MERGE_INSTEAD}"
                )

    def start(self, target: Target, expert: int | None, saved: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return A and B as saved, or else drawn from peft's distributions, with a seed that no layout changes."""
        rank, at = target.rank, expert or 0
        if target.shapes().keys() <= saved.keys():
            a, b = (saved[key].T if target.is_embedding else saved[key] for key in target.shapes())
            return a[at * rank : (at + 1) * rank], b[:, at :: max(target.experts, 1)]
        generator = torch.Generator().manual_seed(zlib.crc32(f"{target.key} {at}".encode()))
        a, b = torch.empty(rank, target.inputs), torch.zeros(target.outputs, rank)
        if target.is_embedding:
            return a.normal_(generator=generator), b if self.config.init_lora_weights else b.normal_(
                generator=generator
            )
        if self.config.init_lora_weights == "gaussian":
            return a.normal_(std=1 / rank, generator=generator), b
        for factor in (a,) if self.config.init_lora_weights else (a, b):
            factor.uniform_(-1, 1, generator=generator).mul_(factor.shape[1] ** -0.5)
        return a, b


def _role(key: str) -> str:
    """A factor's matrix, in whichever layer."""
    return re.sub(r"\.\d+\.", ".", _FACTOR.sub("", key))


def _untrained_modules(family: Family) -> str:
    """Return a pattern for the paths of the towers, the frozen modules and all within them, or else ""."""
    names = (*family.form.towers, *family.form.frozen)
    return rf"(.*\.)?({'|'.join(names)})(\..*)?" if names else ""


def _either(pattern: str, excluded: Iterable[str] | str | None) -> str:
    """peft takes `exclude_modules` as one pattern, or as a list of the ends of paths."""
    if isinstance(excluded, str):
        return excluded if pattern in excluded else f"{excluded}|{pattern}"
    return "|".join([*(rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded or ())), pattern])


def _adapted(family: Family, config: Any) -> Any:
    from peft import get_peft_model

    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return get_peft_model(meta_model(family.whole_config), copy.deepcopy(config))
        except (ValueError, TypeError, NotImplementedError, re.error) as error:
            raise InputError(f"peft cannot apply the lora options to this model: {error}") from error


def _targets(model: Any) -> Iterator[tuple[str, Target]]:
    from peft.tuners.lora import Embedding, LoraLayer, ParamWrapper
    from transformers.pytorch_utils import Conv1D

    for key, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            name = key.removeprefix("base_model.model.").replace(".base_layer", "")
            leaf = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
            if isinstance(layer, ParamWrapper) and isinstance(layer.get_base_layer(), torch.nn.Embedding):
                raise InputError("LoRA takes the embedding in target_modules, and not in target_parameters.")
            rank, scale = layer.r["default"], layer.scaling["default"]
            base = layer.get_base_layer()
            count = layer.num_experts if isinstance(layer, ParamWrapper) and getattr(base, leaf).ndim == 3 else 0
            is_transposed = getattr(base, "is_transposed", False) if count else isinstance(base, Conv1D)
            target = Target(key, rank, scale, layer.in_features, layer.out_features, count, is_transposed=is_transposed)
            if isinstance(layer, Embedding):
                target = Target(key, rank, scale, layer.out_features, layer.in_features, 0, is_embedding=True)
            yield f"{name}.{leaf}", target
