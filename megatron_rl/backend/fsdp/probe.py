"""Find the cheapest form of batching that gives each sample the log-probs that the untouched model gives it alone.

That is a matter of a model's code and config. So the probe reads no weight: it runs a twin with random fp32 weights and
the real widths, which has only as many layers as it takes to include every kind.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_rl.backend.fsdp.packed import Form, Packed, Recipe, build_model, replace_parameters
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.places import layer_stacks
from megatron_rl.device import Device
from megatron_rl.errors import InputError
from megatron_rl.kernels.sets import choose_kernels
from megatron_rl.packing.pack import build_pack
from megatron_rl.sample import Sample

# For a log-prob. Other libraries' CUDA kernels, such as those of recurrent layers, multiply fp32 in TF32.
_TOLERANCES = {"cpu": 2e-4, "cuda": 2e-3}
_DRAWS = 3  # a router's near tie may spoil one draw of tokens, but a fault spoils all


def longest_sample(family: AutoFamily) -> float:
    """A model without RoPE may look its positions up in a table."""
    has_rope = family.options.get("rope_parameters")
    return math.inf if has_rope else getattr(family.hf, "max_position_embeddings", None) or math.inf


def probe(family: AutoFamily, device: Device, budget: int) -> tuple[Recipe, dict[Form, str]]:
    """Return the recipe for micro-batches of up to `budget` tokens, and why each cheaper form failed."""
    failures: dict[Form, str] = {}
    with torch.no_grad(), _without_tf32():
        twin = _Twin(family, device, budget)
        for form in get_args(Form):
            try:
                fault = twin.fault(form)
            except torch.OutOfMemoryError as error:  # which says nothing about the form
                raise InputError(
                    f"Running {family.architecture} on {budget} tokens in fp32, to prove how it can be batched, took "
                    "more than the GPU's memory. Lower packing.max_tokens."
                ) from error
            except Exception as error:
                fault = f"{type(error).__name__}: {error!s:.200}"
            if fault is None:
                return Recipe(form, twin.scale, twin.cap), failures
            failures[form] = fault
    raise InputError(
        f"No way of batching gives {family.architecture} the log-probs that it gives one sample alone, so its gradient "
        f"would be wrong. {' '.join(f'As {form}: {fault}.' for form, fault in failures.items())}"
    )


class _Twin:
    def __init__(self, family: AutoFamily, device: Device, budget: int) -> None:
        self._family, self._device, self._budget = family, device, budget
        self._pools: dict[tuple[int, ...], Tensor] = {}
        self._wanted: dict[int, Tensor] = {}
        try:
            self._untouched = self._model()
            self._untouched.set_attn_implementation("eager")  # `sdpa` ignores a cap on the scores
            self.scale, self.cap = self._after_output_layer()
        except Exception as error:
            raise InputError(f"transformers cannot run {family.architecture} on text alone: {error!r:.300}") from error

    def _model(self) -> Any:
        """Every call gives the same weights. Those of one shape overlap, so the twin needs little memory."""
        model = build_model(self._family, torch.float32, self._device)
        for stack in layer_stacks(model):
            kinds = [_kind(layer, at, self._family.options, len(stack)) for at, layer in enumerate(stack)]
            del stack[max(2, 1 + max(map(kinds.index, kinds))) :]
        numbers = {name: number for number, (name, _) in enumerate(model.named_parameters())}

        def random(name: str, old: nn.Parameter) -> nn.Parameter:
            if (shape := tuple(old.shape)) not in self._pools:
                generator = torch.Generator(self._device.place).manual_seed(len(self._pools))
                pool = torch.randn(old.numel() + 64 * len(numbers), generator=generator, device=self._device.place)
                self._pools[shape] = pool.mul_(shape[-1] ** -0.5) if old.ndim > 1 else pool.mul_(0.3).add_(0.7)
            values = self._pools[shape].narrow(0, 64 * numbers[name], old.numel()).view(shape)
            if self._family.scales_scores(name):  # scores that are too large would magnify rounding
                values = values * shape[-1] ** -0.5
            return nn.Parameter(values, False)

        replace_parameters(model, random)
        return model

    def _after_output_layer(self) -> tuple[float, float]:
        """Put a small and a huge number in the output layer's result, and see what the model makes of them."""
        small, huge = 2.0**-12, 2.0**30

        def overwrite(layer: nn.Module, inputs: Any, logits: Tensor) -> None:
            logits[..., 0], logits[..., 1] = small, huge

        with self._untouched.get_output_embeddings().register_forward_hook(overwrite):
            first, second = self._logits(self._tree(0)[0])[0, :2].tolist()
        scale = 1.0 if math.isclose(first, small, rel_tol=1e-6) else first / small
        return scale, second if second < scale * huge / 2 else 0.0

    def _logits(self, sample: Sample) -> Tensor:
        tokens = self._device.take(torch.cat([sample.prompt, sample.response]))
        return self._untouched(input_ids=tokens[None], use_cache=False).logits[0, len(sample.prompt) - 1 : -1]

    def _tree(self, seed: int) -> list[Sample]:
        """Samples of several lengths, whose prefix tree forks twice. Their first tokens sort them after any filler."""
        generator, vocab_size = torch.Generator().manual_seed(seed), self._family.hf.vocab_size

        def draw(count: int, *start: int) -> list[int]:
            return [*start, *torch.randint(vocab_size // 8, vocab_size // 2, (count,), generator=generator).tolist()]

        prompt, stem = draw(4, vocab_size - 2), draw(17)
        tree = [Sample(prompt=prompt, response=response) for response in (draw(4, *stem), draw(3, *stem), draw(6))]
        return [*tree, Sample(prompt=[vocab_size - 1], response=draw(9))]

    def _filler(self, form: Form) -> list[Sample]:
        """Samples that reach the last position, and in a pack put the tree behind a whole micro-batch."""
        length, vocab_size = max(2, int(min(self._budget, longest_sample(self._family)))), self._family.hf.vocab_size
        count = -(-self._budget // length) if form == "packed" else 1
        tokens = torch.randint(vocab_size // 2, (count, length), generator=torch.Generator().manual_seed(0))
        return [Sample(prompt=row[:-1], response=row[-1:]) for row in tokens]

    def fault(self, form: Form) -> str | None:
        model, kernels = self._model(), choose_kernels(self._device.place)
        packed, layer = Packed(model, form, self._device, kernels, self._budget), model.get_output_embeddings()

        def error(seed: int, filler: list[Sample]) -> float:
            tree = self._tree(seed)
            if seed not in self._wanted:
                self._wanted[seed] = torch.cat(list(map(self._logits, tree))).log_softmax(1)
            tree = tree[:1] if filler and form != "packed" else tree  # every row is padded to the filler's length
            hidden = packed.hidden(build_pack([*filler, *tree], share=form == "packed"))[len(filler) :]
            logits = F.linear(hidden, layer.weight, layer.bias) * self.scale
            logits = self.cap * torch.tanh(logits / self.cap) if self.cap else logits
            return float((logits.log_softmax(1) - self._wanted[seed][: len(logits)]).abs().max().nan_to_num(math.inf))

        tolerance = _TOLERANCES[self._device.place.type]
        beside = f" beside a long sample. A packing.max_tokens below {self._budget} may avoid that"
        for filler, note in (([], ""), (self._filler(form), beside)):
            errors: list[float] = []
            while not errors or errors[-1] > tolerance:
                if len(errors) == _DRAWS:
                    return f"the log-probs differ by {min(errors):.2g}{note}"
                errors.append(error(len(errors), filler))
        return None


def _kind(layer: nn.Module, index: int, options: dict[str, Any], count: int) -> str:
    """Layers are of one kind if their modules, shapes and options differ in nothing but the layer's number."""
    listed = [values[index] for values in options.values() if isinstance(values, list | tuple) and len(values) == count]
    plain = [
        (type(module), name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | int | float | str | None) and name not in ("layer_idx", "layer_number", "layer_id")
    ]
    return repr((listed, plain, [tuple(weight.shape) for weight in layer.parameters()]))


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
