"""Count a model that the FSDP backend trains, from the shapes of its parameters alone."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.places import layer_stacks
from megatron_rl.bridges.served_sizes import ServedSizes
from megatron_rl.config import WorkerConfig
from megatron_rl.plan.activations import element_bytes, head_bytes


class ShardedParameters:
    """Attributes:
    total: With any towers that are not trained, and without any multi-token-prediction layers.
    adapter: The entries of the LoRA factors, which every rank has whole.
    """

    def __init__(self, family: AutoFamily, lora: dict[str, Any] | str | None = None) -> None:
        self.family, model = family, family.model
        self.output_layer = model.get_output_embeddings().weight.numel()
        self._kinds: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)  # by whether trained, and whether whole
        for name, weight in model.named_parameters():
            self._kinds[family.is_trained(name), family.is_whole(name, weight)].append(weight)
        self.served = ServedSizes(family, model.named_parameters())
        self.total = sum(weight.numel() for weight in model.parameters())
        targets = {} if lora is None else PeftTargets(lora, family).targets
        self.adapter = sum(max(one.experts, 1) * one.rank * (one.inputs + one.outputs) for one in targets.values())
        paths = {module: path for path, module in model.named_modules()}
        layers = [layer for stack in layer_stacks(model) for layer in stack]
        self._root = self.total - sum(weight.numel() for layer in layers for weight in layer.parameters())
        layers = [layer for layer in layers if family.is_trained(f"{paths[layer]}.")] or [model]
        self._layers = [[weight for weight in layer.parameters() if weight.ndim] for layer in layers]
        self._widths = [sum(self._saved(*named) for named in layer.named_parameters()) for layer in layers]

    def _saved(self, name: str, weight: Tensor) -> int:
        """Estimate a token's entries that a weight's module saves: a matrix's input and output, or a norm's in fp32."""
        if weight.ndim > 1:
            return self.family.uses(name, weight) * sum(weight.shape[-2:])
        return 4 * weight.numel() * ("norm" in name or "ln_" in name)

    def _largest(self, config: WorkerConfig) -> int:
        """Return the entries of the largest layer as it is gathered, with the padding of every shard."""
        return config.parallel.dp * max(_shard_entries(weights, config) for weights in self._layers)

    def held(self, config: WorkerConfig, *, only_trained: bool = False) -> tuple[int, int]:
        """Return the first rank's entries in shards, and those of the weights that it has whole."""
        kinds = [True] if only_trained else [True, False]
        sharded = sum(_shard_entries(self._kinds[is_trained, False], config) for is_trained in kinds)
        if config.model.head == "value" and not self.family.hf.tie_word_embeddings:
            sharded -= self.output_layer // config.parallel.dp
        return sharded, sum(weight.numel() for is_trained in kinds for weight in self._kinds[is_trained, True])

    def frozen_bytes(self, config: WorkerConfig) -> int:
        """Of a reference, a teacher, or the base under an adapter."""
        sharded, whole = self.held(config)
        return element_bytes(config) * sharded + 4 * whole

    def layer_bytes(self, config: WorkerConfig) -> list[int]:
        """What each layer saves for its backward pass."""
        return [width * element_bytes(config) * config.packing.max_tokens for width in self._widths]

    def working_bytes(self, config: WorkerConfig) -> int:
        """The peak of a pass that keeps nothing. The root is whole, as are two layers and a buffer for a third."""
        gathered = element_bytes(config) * (self._root + 3 * self._largest(config))
        return gathered + max(*self.layer_bytes(config), head_bytes(config, self.family, 0, distills=False))

    def training_bytes(self, config: WorkerConfig, distills: bool) -> int:
        size, each, largest = element_bytes(config), self.layer_bytes(config), self._largest(config)
        kept, backward = sum(each), max(each) // 2
        if config.model.recompute == "full":
            kept, backward = len(each) * size * config.packing.max_tokens * self.family.hf.hidden_size, 3 * backward
        gathered, head = size * (self._root + 3 * largest), head_bytes(config, self.family, 0, distills)
        if config.lora is None:  # whole gradients, and their fp32 copies on the way to being reduced
            gathered += size * self._root
            backward, head = backward + (size + 8) * largest, head + (size + 4) * self.output_layer
        return gathered + max(kept + max(backward, head), 4 * self._root * (config.lora is None))


def _shard_entries(weights: Iterable[Tensor], config: WorkerConfig) -> int:
    """FSDP cuts the first axis, and pads the shards. With fewer experts than ranks, each rank has room for one."""
    return sum(-(-len(weight) // config.parallel.dp) * weight.shape[1:].numel() for weight in weights)
