"""MLA's two latent norms take `rms_norm_eps`, as they do in SGLang and in Megatron.

In most models transformers leaves them at 1e-6, so it would compute another model than the one that is served.
"""

from typing import Any


def set_latent_epsilon(model: Any) -> None:
    """Give the latent norms of transformers' model, if it has any, the epsilon of its config."""
    for path, module in model.named_modules():
        if path.endswith((".q_a_layernorm", ".kv_a_layernorm")):
            module.variance_epsilon = model.config.get_text_config(decoder=True).rms_norm_eps
