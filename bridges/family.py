"""What the library must know about a model family: its layers, its weights and its limits."""

import copy
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from megatron_rl.bridges.form import Form
from megatron_rl.bridges.layer_specs import LayerSpec
from megatron_rl.bridges.placeholders import placeholders
from megatron_rl.bridges.reader import Stored
from megatron_rl.bridges.rules import WeightRule, common_rules, renamed
from megatron_rl.bridges.specs.grouped_query import GroupedQuerySpec
from megatron_rl.bridges.specs.latent import LatentSpec
from megatron_rl.bridges.specs.mlp import BRIDGE_NAMES, MLPSpec


class Multipliers(NamedTuple):
    """Constant factors on the embeddings, on what each block adds to the residual stream, and on the logits.

    Attributes:
        rounds_embedding: Whether the factor on the embeddings is first rounded to the model's dtype, as in Gemma.
    """

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    rounds_embedding: bool = False


class Family:
    """Wraps a transformers config. A subclass adds its own limits and Megatron options.

    Attributes:
        bridge: The `model_type` of the mbridge bridge to start from, if it is another family's.
        weight_names: Where that bridge's names are wrong or missing: from the end of a Megatron name to the
            `hf_names` of its `WeightRule`.
        form: Where the language model lies in the checkpoint, and what else that holds.
        hf: The config of the language model, which in a multimodal model is a part of `whole_config`.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    bridge: ClassVar[str | None] = None
    weight_names: ClassVar[dict[str, list[str]]] = {}
    form: ClassVar[Form] = Form()

    def __init__(self, hf_config: Any) -> None:
        self._config = self.hf = hf_config
        if "text_config" in hf_config.sub_configs:
            self.hf = copy.deepcopy(hf_config.text_config)
            # The output layer belongs to the outer model, so transformers ties it as the outer config says.
            self.hf.tie_word_embeddings = getattr(hf_config, "tie_word_embeddings", False)
            self.hf.architectures = hf_config.architectures
        self.options: dict[str, Any] = self.hf.to_dict()

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        """Return the folder's config as an object of transformers, without running any code of the folder."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def fit_to(self, stored: Mapping[str, Stored]) -> None:
        """Follow the form of a checkpoint's tensors, named as in its files, where config.json leaves it open."""

    def as_saved(self, buckets: Iterable[Mapping[str, Tensor]]) -> Iterable[Mapping[str, Tensor]]:
        """Give exported tensors the form that `fit_to` found, where a saved model's differs from an export's."""
        return buckets

    @property
    def whole_config(self) -> Any:
        """What transformers builds the model from."""
        return self._config

    @property
    def placeholders(self) -> dict[int, str]:
        """The token ids that stand for images and the like, which no prompt may have, and what each stands for."""
        return placeholders(self.whole_config)

    @property
    def class_stem(self) -> str:
        """What the names of the family's classes in transformers start with."""
        return self.architecture.removesuffix("ForCausalLM").removesuffix("ForConditionalGeneration")

    @property
    def head_width(self) -> int:
        """Of the hidden states that the output layer reads."""
        return self.hf.hidden_size

    @property
    def critic_architecture(self) -> str:
        """The class under which transformers loads this family with a value head."""
        return f"{self.class_stem}ForTokenClassification"

    @property
    def head_dim(self) -> int:
        return self.options.get("head_dim") or self.hf.hidden_size // self.hf.num_attention_heads

    @property
    def prediction_layers(self) -> int:
        """The multi-token-prediction layers that a checkpoint may hold after the model's own."""
        return 0

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers()

    @property
    def experts(self) -> int:
        return 0

    @property
    def top_k(self) -> int:
        return 0

    @property
    def expert_width(self) -> int:
        return 0

    @property
    def shared_width(self) -> int:
        """Of the expert that every token passes through, if there is one."""
        return 0

    @property
    def sparse_layers(self) -> list[bool]:
        """Which layers have experts."""
        return [False] * self.hf.num_hidden_layers

    @property
    def mlp_spec(self) -> MLPSpec:
        return MLPSpec()

    @property
    def logit_cap(self) -> float | None:
        """The bound that a tanh puts on the logits, if there is one."""
        return None

    @property
    def attention_parameters(self) -> int:
        """In one layer, on average."""
        return sum(spec.attention.costs(self.hf).token for spec in self.layer_specs) // self.hf.num_hidden_layers

    @property
    def attention_width(self) -> int:
        """The multiplications for one query and one key, in one layer, on average."""
        return sum(spec.attention.costs(self.hf).pair for spec in self.layer_specs) // self.hf.num_hidden_layers

    @property
    def active_parameters(self) -> int:
        """Those that one token passes through, in all the layers."""
        hidden, mlp = self.hf.hidden_size, self.mlp_spec
        routed = mlp.matrices * self.top_k * self.expert_width * (mlp.latent or hidden) + 2 * hidden * (mlp.latent or 0)
        sparse = routed + mlp.matrices * hidden * self.shared_width
        kinds = [spec.mlp for spec in self.layer_specs]
        dense = mlp.matrices * hidden * self.hf.intermediate_size if "dense" in kinds else 0
        return len(kinds) * self.attention_parameters + kinds.count("experts") * sparse + kinds.count("dense") * dense

    def layer(self, index: int) -> LayerSpec:
        is_latent = (self.bridge or self.model_type) == "deepseek_v3"
        attention = LatentSpec(interleaved=bool(self.hf.rope_interleave)) if is_latent else GroupedQuerySpec()
        return LayerSpec(attention, "experts" if self.sparse_layers[index] else "dense")

    @cached_property
    def layer_specs(self) -> list[LayerSpec]:
        """`plan` asks thousands of times."""
        return [self.layer(index) for index in range(self.hf.num_hidden_layers)]

    @property
    def shares_prefixes(self) -> bool:
        return all(spec.attention.shares_prefixes for spec in self.layer_specs)

    def weight_rules(self) -> list[WeightRule]:
        """A rule that no weight of the model fits is ignored."""
        specs, rules = self.layer_specs, dict[str, WeightRule]()
        for has_experts in dict.fromkeys(spec.mlp == "experts" for spec in specs):
            rules |= {rule.name: rule for rule in self.mlp_spec.weight_rules(has_experts)}
        narrower = []  # where two kinds of attention have a weight of one name, the later kind's rule names its layers
        for kind in dict.fromkeys(spec.attention for spec in specs):
            layers = tuple(index for index, spec in enumerate(specs) if spec.attention == kind)
            own = kind.weight_rules(self.hf)
            narrower += [rule._replace(layers=layers) for rule in own if rules.setdefault(rule.name, rule) != rule]
        of_bridge = BRIDGE_NAMES.get(self.bridge or self.model_type, {})
        every = [*common_rules(self.hf.vocab_size), *rules.values(), *narrower]
        return renamed(renamed(every, of_bridge), self.weight_names)

    def supported(self) -> dict[str, tuple[Any, ...]]:
        """For each option of config.json that changes the model, the values that are implemented."""
        return {
            "hidden_act": ("silu",),
            "attention_bias": (None, False),
            "mlp_bias": (None, False),
            "use_sliding_window": (None, False),
            "layer_types": (None, ["full_attention"] * self.hf.num_hidden_layers),
            "is_causal": (None, True),
            "partial_rotary_factor": (None, 1),
        }

    def megatron_options(self) -> dict[str, Any]:
        """Fields of Megatron's TransformerConfig that mbridge leaves out or gets wrong."""
        return {}


class MoEFamily(Family):
    """By default every layer has experts, whose weights are a softmax over the chosen ones."""

    @property
    def experts(self) -> int:
        return self.hf.num_local_experts

    @property
    def top_k(self) -> int:
        return self.hf.num_experts_per_tok

    @property
    def expert_width(self) -> int:
        return self.hf.moe_intermediate_size

    @property
    def sparse_layers(self) -> list[bool]:
        return [True] * self.hf.num_hidden_layers

    @property
    def normalizes(self) -> bool:
        """Whether the chosen experts' weights are scaled to add up to 1."""
        return True

    def supported(self) -> dict[str, tuple[Any, ...]]:
        # A lone expert whose weight is normalized to 1 gives the router no gradient, and Megatron refuses it.
        single = {"num_experts_per_tok": (2,)} if self.top_k == 1 and self.normalizes else {}
        return super().supported() | single

    def megatron_options(self) -> dict[str, Any]:
        return {
            "num_moe_experts": self.experts,
            "moe_router_topk": self.top_k,
            "moe_ffn_hidden_size": self.expert_width,
            "moe_shared_expert_intermediate_size": self.shared_width or None,
            "moe_layer_freq": [int(sparse) for sparse in self.sparse_layers],
            "moe_router_pre_softmax": not self.normalizes,
        }
