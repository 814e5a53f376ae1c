"""The MoE that DeepSeek-V3 and GLM-4.5 share: leading dense layers, shared experts, and biased sigmoid routing."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.bridges.family import MoEFamily
from megatron_rl.bridges.reader import Stored, is_in_fp32
from megatron_rl.bridges.specs.mlp import MLPSpec


def has_fp32_routers(stored: Mapping[str, Stored]) -> bool:
    """Whether a narrower checkpoint has its routers in fp32, as transformers saves these models."""
    return is_in_fp32(stored, ".gate.weight") and not is_in_fp32(stored, "embed_tokens.weight")


class SigmoidMoE(MoEFamily):
    _fp32_router = False

    def fit_to(self, stored: Mapping[str, Stored]) -> None:
        self._fp32_router = has_fp32_routers(stored)

    @property
    def mlp_spec(self) -> MLPSpec:
        return MLPSpec(fp32_router=self._fp32_router)

    @property
    def prediction_layers(self) -> int:
        return getattr(self.hf, "num_nextn_predict_layers", None) or 0  # not every transformers knows this option

    @property
    def shared_width(self) -> int:
        return self.hf.n_shared_experts * self.expert_width

    @property
    def sparse_layers(self) -> list[bool]:
        return [layer >= self.hf.first_k_dense_replace for layer in range(self.hf.num_hidden_layers)]

    @property
    def _limits_groups(self) -> bool:
        return bool(self.hf.n_group and self.hf.topk_group) and self.hf.topk_group < self.hf.n_group

    def supported(self) -> dict[str, tuple[Any, ...]]:
        # transformers scores a group by its best two experts, and Megatron by its best top_k // topk_group.
        groups = self.hf.topk_group
        return super().supported() | {
            "num_experts_per_tok": tuple(
                range(2 * groups, 3 * groups) if self._limits_groups else [max(self.top_k, 2)]
            ),
            "norm_topk_prob": (True,),
            "scoring_func": (None, "sigmoid"),
            "topk_method": (None, "noaux_tc"),
            "moe_layer_freq": (None, 1),
        }

    def megatron_options(self) -> dict[str, Any]:
        groups = {"moe_router_num_groups": self.hf.n_group, "moe_router_group_topk": self.hf.topk_group}
        return {
            **super().megatron_options(),
            **(groups if self._limits_groups else {}),
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": self.hf.routed_scaling_factor,
        }
