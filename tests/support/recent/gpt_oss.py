"""gpt-oss, with a limit that clamps many gates and up projections."""

from transformers import GptOssConfig

from tests.support.recent import COMMON, Case

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}


def config(**options):
    own = {"head_dim": 16, "sliding_window": 11, "num_local_experts": 8, "num_experts_per_tok": 3}
    own |= {"swiglu_limit": 0.9, "swiglu_alpha": 1.4, "rope_parameters": YARN | {"rope_theta": 100.0, "beta_fast": 4.0}}
    return GptOssConfig(**COMMON | own | options)


CASES = {"gpt-oss": Case(config, main=True)}
