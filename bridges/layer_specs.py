"""What one layer is made of. `specs/` has the kinds of attention and MLP."""

from typing import Literal, NamedTuple

from megatron_rl.bridges.specs.base import AttentionSpec


class LayerSpec(NamedTuple):
    """Attributes:
    post_norms: Whether the outputs of the attention and of the MLP are normalized too, as in Gemma.
    """

    attention: AttentionSpec
    mlp: Literal["dense", "experts", "none"]
    post_norms: bool = False
