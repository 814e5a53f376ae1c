"""What MLA sends between CP ranks, and the layouts that only it treats apart."""

import dataclasses
from unittest import mock

import pytest
import torch

from megatron_rl.losses import GRPOLoss
from megatron_rl.model.options import choose_layers
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.workers import config, train_once

SAMPLES = recent.tree_samples()[3:9]
LARGE = [pytest.mark.slow, pytest.mark.large]


@pytest.mark.parametrize("name", ["glm4-moe-lite", pytest.param("deepseek-v32", marks=LARGE)])
def test_cp_ranks_exchange_only_latents_and_the_rotated_key(tmp_path, name):
    """Each TP rank sends its own tokens alone. An indexer adds its keys, which have no gradient."""
    options, hf = config(recent.save_case(tmp_path, name), parallel={"tp": 2, "cp": 2}), recent.cases()[name].config()

    def run():
        from megatron.core import parallel_state as mpu
        from megatron.core.tensor_parallel import mappings

        def watched(function):
            def call(output, source, group):
                if group is mpu.get_context_parallel_group():
                    shapes.append((function, min(len(output), len(source)), source[0].numel()))
                return original(output, source, group=group)

            original = getattr(mappings, function)
            return call

        shapes = []
        functions = {function: watched(function) for function in ("dist_all_gather_func", "dist_reduce_scatter_func")}
        with mock.patch.multiple(mappings, **functions):
            return shapes, train_once(options, SAMPLES, GRPOLoss())[0]["tokens/computed"]

    shapes, tokens = on_ranks(4, run)[0]
    own, width = -(-tokens // 4), hf.kv_lora_rank + hf.qk_rope_head_dim
    forward = [("dist_all_gather_func", own, one) for one in [getattr(hf, "index_head_dim", None), width] if one]
    assert shapes == forward * 4 + [("dist_reduce_scatter_func", own, width)] * 4


@pytest.mark.parametrize("cp", [pytest.param(cp, marks=LARGE) for cp in (1, 2)])
@pytest.mark.parametrize("name", ["glm4-moe-lite", "glm-dsa"])
def test_tp_without_sequence_parallelism(tmp_path, name, cp):
    """Only a family without experts may ask for it."""
    case = recent.cases()[name]
    dense = case.config()
    dense.mlp_layer_types = ["dense"] * dense.num_hidden_layers
    with mock.patch.object(recent, "cases", return_value={name: case._replace(config=lambda: dense)}):
        path = recent.save_case(tmp_path, name)
    options = config(path, parallel={"tp": 2, "cp": cp, "sequence_parallel": False})

    def run():
        with mock.patch("megatron_rl.backend.megatron.backend.check_layout"):
            return train_once(options, SAMPLES, GRPOLoss())[1]

    wanted = recent.gradient(name, path, SAMPLES, torch.float64)
    assert recent.worst_error(on_ranks(2 * cp, run)[0], wanted)[0] < reference.TOLERANCE


@pytest.mark.slow
@pytest.mark.large
def test_the_ring_gets_expanded_keys_and_values_of_the_ranks_own_tokens(tmp_path):
    """With our own attention in the place of Transformer Engine's."""
    path = recent.save_case(tmp_path, "glm4-moe-lite")
    options = config(path, parallel={"tp": 2, "cp": 2}, packing={"share_prefixes": False})

    def run():
        from megatron_rl.model.attention.core import PackedAttention, RingAttention

        shapes = set()

        def start(core, config, pg_collection, **unused):
            PackedAttention.__init__(core, config, pg_collection)

        def attend(core, query, key, value, inputs):
            shapes.add((len(key) == len(value) == len(inputs.pack.tokens), key.shape[1:], value.shape[1:]))
            return PackedAttention.attend(core, query, key, value, inputs)

        ring = dataclasses.replace(choose_layers(options, "cpu"), ring=True)
        with (
            mock.patch.multiple(RingAttention, __init__=start, attend=attend),
            mock.patch("megatron_rl.model.model.choose_layers", return_value=ring),
        ):
            return train_once(options, SAMPLES, GRPOLoss())[1], shapes

    found, shapes = on_ranks(4, run)[0]
    assert shapes == {(True, (2, 12), (2, 6))}
    assert recent.worst_error(found, recent.gradient("glm4-moe-lite", path, SAMPLES))[0] < reference.TOLERANCE
