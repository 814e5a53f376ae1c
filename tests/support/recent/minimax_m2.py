"""MiniMax-M2, with a config.json as it is published: `rotary_dim` says how much of a head is rotated."""

import json

import transformers

from tests.support.recent import COMMON, Case

_OPTIONS = {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}


def _publish(folder):
    options = json.loads((folder / "config.json").read_text())
    options.pop("partial_rotary_factor", None)
    options["rope_theta"] = options.pop("rope_parameters")["rope_theta"]
    options |= {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
    (folder / "config.json").write_text(json.dumps(options | {"use_mtp": True, "num_mtp_modules": 3}))


CASES = {"minimax-m2": Case(lambda: transformers.MiniMaxM2Config(**COMMON, **_OPTIONS), publish=_publish)}
