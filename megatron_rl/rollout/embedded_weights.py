"""The weights of the embedded engine's model: from a checkpoint, and then from each update."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_rl.bridges.auto_convert import restore_router_biases
from megatron_rl.bridges.checkpoint import ADAPTER_CONFIG, HFCheckpoint
from megatron_rl.bridges.companions import GENERATION_FILE
from megatron_rl.bridges.latent_norms import set_latent_epsilon
from megatron_rl.bridges.names import HF_OUTPUT_LAYER
from megatron_rl.bridges.places import UpdateSlots, auto_class, meta_model
from megatron_rl.bridges.registry import FAMILIES
from megatron_rl.errors import InputError


def load_model(checkpoint: HFCheckpoint, config: Any, dtype: torch.dtype) -> Any:
    checkpoint.open()  # names a damaged file, or a pickle that is not plain weights
    if checkpoint.scheme:
        model, loading = _dequantized(checkpoint, config, dtype)
    else:
        options = {"config": config, "dtype": dtype, "output_loading_info": True, "trust_remote_code": False}
        model, loading = auto_class(config).from_pretrained(checkpoint.folder, **options)
    family = FAMILIES.get(config.model_type)
    if missing := sorted(name for name in loading["missing_keys"] if not (family and family.form.is_outside(name))):
        raise InputError(f"{checkpoint.name} lacks {len(missing)} tensors, which would be random: {missing[:4]}.")
    for name, module in reversed(list(model.named_modules())):
        if hasattr(module, "get_base_layer"):  # transformers has applied an adapter that lies beside the weights
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    set_latent_epsilon(model)
    restore_router_biases(model, checkpoint)
    model._weight_conversions = None  # updates have the family's usual names, however these files spell them
    return model


def _dequantized(checkpoint: HFCheckpoint, config: Any, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """The engine gets the very values that a worker starts from, and needs no kernel or package for their form."""
    from transformers import GenerationConfig

    if (checkpoint.folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"{checkpoint.name} holds an adapter beside quantized weights. Merge the two with save_hf.")
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    tensors = {
        name: one.contiguous().to(dtype) if one.reader.is_quantized(name) else one.contiguous().clone()
        for name, one in checkpoint.open().items()
    }
    options = {"config": config, "state_dict": tensors, "dtype": dtype, "output_loading_info": True}
    model, loading = type(meta_model(config)).from_pretrained(None, **options)
    if (checkpoint.folder / GENERATION_FILE).is_file():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return model, loading


def update_model(model: Any, buckets: Iterable[Mapping[str, Tensor]]) -> None:
    """An update must bring every tensor of the language model once."""
    family, head = FAMILIES.get(model.config.model_type), model.get_output_embeddings()
    slots = UpdateSlots(model, family.form if family else None)
    for bucket in buckets:
        for name, tensor in bucket.items():
            if name.endswith(HF_OUTPUT_LAYER) and head.weight is model.get_input_embeddings().weight:
                # An adapter has changed the two apart.
                head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
                slots.add(name, head.weight.data)
            slots.fill(name, tensor)
    if left := slots.unfilled():
        raise InputError(f"The weight update left out {len(left)} tensors, among them {left[0]}.")
