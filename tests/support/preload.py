"""What a worker imports on first use, so that each forked rank need not."""

import gc

import peft  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.modeling_rope_utils

from megatron_rl import WorkerGroup  # noqa: F401
from megatron_rl.bridges.registry import FAMILIES

for model_type in FAMILIES.keys() & transformers.CONFIG_MAPPING.keys():
    transformers.AutoConfig.for_model(model_type)

gc.freeze()  # a collection in a forked rank would copy every page of these modules
