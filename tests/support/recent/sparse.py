import transformers

from tests.support.recent import Case
from tests.support.recent.glm4_moe_lite import LATENT_MOE, add_prediction_layer

# transformers breaks ties arbitrarily. With this many heads, no two scores are 0.
_SPARSE = {**LATENT_MOE, "first_k_dense_replace": 1, "index_topk": 12, "index_n_heads": 24, "index_head_dim": 8}


def _deepseek():
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
    groups = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "n_routed_experts": 16}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    return transformers.DeepseekV32Config(**_SPARSE | groups, rope_parameters=rope)


def _glm():
    """An even split into two or four chunks would start one at a layer without an indexer."""
    kinds = ["full", "full", "shared", "shared", "full", "full"]
    return transformers.GlmMoeDsaConfig(
        **_SPARSE | {"num_hidden_layers": len(kinds), "first_k_dense_replace": 3},
        indexer_types=kinds,
        indexer_rope_interleave=True,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    )


CASES = {
    "deepseek-v32": Case(_deepseek, publish=add_prediction_layer),
    "glm-dsa": Case(_glm, publish=add_prediction_layer, main=True),
}
