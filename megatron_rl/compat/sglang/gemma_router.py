"""SGLang 1.0.1 folds the scale of a Gemma 4 router into its norm at the first forward pass, and never again.

On any device, a weight update would thus leave the server routing with the old scale.
"""

from functools import partial
from typing import Any

from torch import Tensor


def refold_on_load() -> None:
    from sglang.srt.models.gemma4_causal import Gemma4Router

    build = Gemma4Router.__init__

    def load(router: Any, scale: Tensor, loaded: Tensor) -> None:
        scale.data.copy_(loaded)
        router.fuse_scale()  # in place, as a captured CUDA graph needs

    def build_with_loader(router: Any, *arguments: Any, **options: Any) -> None:
        build(router, *arguments, **options)
        router.scale.weight_loader = partial(load, router)

    Gemma4Router.__init__ = build_with_loader
