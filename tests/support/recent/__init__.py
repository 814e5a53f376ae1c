"""Tiny random checkpoints of the families that `tests/families` runs through every feature.

Each module here has `CASES`, a dict of `Case` by name.
"""

import contextlib
import importlib
import pkgutil
import random
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from megatron_rl import Sample
from megatron_rl.bridges import read_family
from tests.support import reference
from tests.support.models import SMALL, VOCAB, make_samples

COMMON = SMALL | {"pad_token_id": None}


class Case(NamedTuple):
    """Attributes:
    config: Returns a new transformers config.
    adjust: Changes the random model before it is saved.
    publish: Rewrites the saved folder to the form in which such models are published, with any prediction layers.
    read_config: Reads the folder's config, where `AutoConfig` cannot.
    main: Whether CI runs every feature on it. Of the others it checks one layout's gradient, and `save_hf`.
    """

    config: Callable
    adjust: Callable = lambda model: None
    publish: Callable = lambda folder: None
    read_config: Callable = transformers.AutoConfig.from_pretrained
    main: bool = False


def cases():
    modules = [importlib.import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__)]
    return {name: case for module in modules for name, case in module.CASES.items()}


def fitted(path, **parallel):
    """Return the layout, without its sizes for experts if the model has none."""
    return {
        option: size for option, size in parallel.items() if read_family(path).experts or option not in ("ep", "etp")
    }


def _class(config):
    has_towers = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM


def save_case(folder, name, seed=0, **changes):
    """`changes` go to the language model's config."""
    case = cases()[name]
    config = case.config()
    config.get_text_config(decoder=True).update(changes)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = _class(config).from_config(config, dtype=torch.float32)
        for parameter in model.parameters():  # so that no bias, sink or norm weight has a value that hides a mistake
            parameter += (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
        case.adjust(model)
    model.save_pretrained(folder)
    case.publish(Path(folder))
    return str(folder)


def load(name, path, dtype=torch.float32):
    config, eager = cases()[name].read_config(path), {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, loading = _class(config).from_pretrained(path, config=config, dtype=dtype, output_loading_info=True, **eager)
    assert not loading["missing_keys"]
    return reference.as_served(model)


def stored(folder):
    """transformers misnames Kimi K2.5's layers as it saves them."""
    tensors = (item for file in Path(folder).glob("model*.safetensors") for item in load_file(file).items())
    return {name.replace(".model.blocks.", ".model.layers."): one.clone() for name, one in tensors}


class _InDouble(TorchFunctionMode):
    """transformers casts to fp32 in its norms, softmaxes and recurrences, whatever the model's dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{key: wide(value) for key, value in (kwargs or {}).items()})


class _Routed(TorchFunctionMode):
    """Every router ends in a top-k over `[tokens, experts]`. This gives it the sample's routes, layer by layer."""

    def __init__(self, sample, family):
        super().__init__()
        self._experts = family.experts
        self.routes = [sample.routed_experts[:, at].long() for at, sparse in enumerate(family.sparse_layers) if sparse]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result
        chosen = torch.cat([self.routes.pop(0), result.indices[-1:]])
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))


def with_routes(samples, path):
    """Give a MoE's samples random routes, which are the same where the tokens so far are."""
    if not (family := read_family(path)).experts:
        return samples

    def draw(tokens):
        generator = torch.Generator().manual_seed(zlib.crc32(bytes(tokens)))
        return torch.rand(len(family.sparse_layers), family.experts, generator=generator).argsort()[:, : family.top_k]

    rows = [[*sample.prompt.tolist(), *sample.response.tolist()] for sample in samples]
    routes = [torch.stack([draw(row[:stop]) for stop in range(1, len(row))]) for row in rows]
    return [sample.replace(routed_experts=own) for sample, own in zip(samples, routes, strict=True)]


def _distribution(model, sample, family):
    if sample.routed_experts is None:
        return reference.distribution(model, sample)
    with _Routed(sample, family) as mode:
        logprobs = reference.distribution(model, sample)
    assert not mode.routes
    return logprobs


def as_gradient(model):
    """Return the gradient under the checkpoint's names. It takes the place of the model's weights."""
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for buffer in model.buffers():
        buffer.zero_()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return stored(folder)


def gradient(name, path, samples, dtype=torch.float32, token_loss=reference.clipped_surrogate):
    model, family = load(name, path, dtype), read_family(path)
    with _InDouble() if dtype == torch.float64 else contextlib.nullcontext():
        losses = [token_loss(_distribution(model, sample, family), sample) for sample in samples]
        reference.reduce(losses, samples, "token_mean").backward()
    return as_gradient(model)


def worst_error(found, wanted):
    """Return the largest error of a tensor relative to its own size, and its name. Untrained ones may be missing."""
    assert found.keys() <= wanted.keys(), sorted(found.keys() - wanted.keys())
    assert not [name for name in wanted.keys() - found.keys() if wanted[name].any()]
    assert [name for name, one in found.items() if one.shape != wanted[name].shape] == []
    errors = {name: (one.double() - wanted[name]).norm() for name, one in found.items()}
    assert [name for name, error in errors.items() if not error.isfinite()] == []
    return max((float(error / wanted[name].double().norm()) if error else 0.0, name) for name, error in errors.items())


def tree_samples():
    """Short ragged groups, and a tree whose prompt and stem are each longer than any window or chunk."""
    rng = random.Random(1)
    prompt, stem = ([rng.randrange(VOCAB) for _ in range(count)] for count in (37, 70))
    responses = [[*stem, 3, 9, 4], [*stem, 8, 8], [*stem[:2], 7], [5, 6, 2, 11]]
    tree = [Sample(prompt=prompt, response=one, advantages=at - 1.3, group=9) for at, one in enumerate(responses)]
    return [sample.replace(old_logprobs=None, rollout_logprobs=None) for sample in make_samples()[:7]] + tree
