"""What one layer is made of. `specs/` has the kinds of attention and MLP."""

from typing import Literal, NamedTuple

from megatron_rl.bridges.specs.base import AttentionSpec


class LayerSpec(NamedTuple):
    """Attributes:
    post_norms: Whether the outputs of the attention and of the MLP are normalized too, as in Gemma.
    scaled: Whether a layer with `post_norms` multiplies its output by a stored number, which is not trained.
    experts_beside_mlp: Whether the shared expert, the router and the routed experts each have norms of their own.
    """

    attention: AttentionSpec
    mlp: Literal["dense", "experts", "none"]
    post_norms: bool = False
    scaled: bool = False
    experts_beside_mlp: bool = False
