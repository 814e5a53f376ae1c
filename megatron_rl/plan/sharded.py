"""Count a model that the FSDP backend trains, from the shapes of its parameters alone."""

from collections import Counter
from typing import Any

from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.peft_targets import PeftTargets
from megatron_rl.bridges.places import layer_stacks
from megatron_rl.config import WorkerConfig
from megatron_rl.plan.activations import element_bytes, head_bytes

# What transformers' layers save for a token, for each input and output of their matrices. Their norms keep fp32 copies.
_SAVED_ENTRIES = 1.4


class ShardedParameters:
    """Attributes:
    total: With any towers that are not trained, and without any multi-token-prediction layers.
    adapter: The entries of the LoRA factors, which every rank has whole.
    """

    def __init__(self, family: AutoFamily, lora: dict[str, Any] | str | None = None) -> None:
        self.family, model = family, family.model
        self.output_layer = model.get_output_embeddings().weight.numel()
        self._kinds: Counter[tuple[bool, bool]] = Counter()  # by whether they are trained, and whether they are whole
        for name, weight in model.named_parameters():
            self._kinds[family.is_trained(name), family.is_whole(name, weight)] += weight.numel()
        self.total = self._kinds.total()
        targets = {} if lora is None else PeftTargets(lora, family).targets
        self.adapter = sum(max(one.experts, 1) * one.rank * (one.inputs + one.outputs) for one in targets.values())
        paths = {module: path for path, module in model.named_modules()}
        layers = [layer for stack in layer_stacks(model) for layer in stack]
        self._root = self.total - sum(weight.numel() for layer in layers for weight in layer.parameters())
        layers = [layer for layer in layers if family.is_trained(f"{paths[layer]}.")] or [model]
        self._largest = max(sum(weight.numel() for weight in layer.parameters()) for layer in layers)
        self._widths = [
            sum(family.uses(name, one) * sum(one.shape[-2:]) for name, one in layer.named_parameters() if one.ndim > 1)
            for layer in layers
        ]

    def held(self, config: WorkerConfig, *, only_trained: bool = False) -> tuple[int, int]:
        """Return a rank's entries in shards, and those of the weights that it has whole."""
        kinds = [True] if only_trained else [True, False]
        sharded, whole = (sum(self._kinds[is_trained, is_whole] for is_trained in kinds) for is_whole in (False, True))
        if config.model.head == "value" and not self.family.hf.tie_word_embeddings:
            sharded -= self.output_layer
        return sharded // config.parallel.dp, whole

    def frozen_bytes(self, config: WorkerConfig) -> int:
        """Of a reference, a teacher, or the base under an adapter."""
        sharded, whole = self.held(config)
        return element_bytes(config) * sharded + 4 * whole

    def layer_bytes(self, config: WorkerConfig) -> list[int]:
        """What each layer saves for its backward pass."""
        return [
            int(_SAVED_ENTRIES * width) * element_bytes(config) * config.packing.max_tokens for width in self._widths
        ]

    def working_bytes(self, config: WorkerConfig) -> int:
        """The peak of a pass that keeps nothing. The root is whole, as are two layers and a buffer for a third."""
        gathered = element_bytes(config) * (self._root + 3 * self._largest)
        return gathered + max(*self.layer_bytes(config), head_bytes(config, self.family, 0, distills=False))

    def training_bytes(self, config: WorkerConfig, distills: bool) -> int:
        size, each = element_bytes(config), self.layer_bytes(config)
        kept, backward = sum(each), max(each) // 2
        if config.model.recompute == "full":
            kept, backward = len(each) * size * config.packing.max_tokens * self.family.hf.hidden_size, 3 * backward
        gathered, head = size * (self._root + 3 * self._largest), head_bytes(config, self.family, 0, distills)
        if config.lora is None:  # whole gradients, and their fp32 copies on the way to being reduced
            gathered += size * self._root
            backward, head = backward + (size + 8) * self._largest, head + (size + 4) * self.output_layer
        return gathered + max(kept + max(backward, head), 4 * self._root * (config.lora is None))
