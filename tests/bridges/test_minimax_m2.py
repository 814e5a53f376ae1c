"""What MiniMax-M2's published files have that `save_pretrained` does not write."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import read_family
from megatron_rl.bridges.auto_family import AutoFamily
from megatron_rl.bridges.rope import rope_frequencies
from megatron_rl.rollout import EmbeddedEngine
from tests.support import recent
from tests.support.workers import config, sharded, weights

BF16 = {"dtype": "bfloat16"}


def test_routers_in_fp32_stay_so_in_a_bf16_model(tmp_path):
    path = recent.save_case(tmp_path / "model", "minimax-m2")
    wide = ("gate.weight", "e_score_correction_bias")
    given = {name: one if name.endswith(wide) else one.bfloat16() for name, one in recent.stored(path).items()}
    save_file(given, f"{path}/model.safetensors", {"format": "pt"})
    with MegatronWorker(config(path, model=BF16)) as worker:
        worker.save_hf(tmp_path / "again")
    torch.testing.assert_close(recent.stored(tmp_path / "again"), given, rtol=0, atol=0)


def test_rotary_dim_says_how_much_is_rotated_and_nothing_may_contradict_it(tmp_path):
    path, file = recent.save_case(tmp_path, "minimax-m2"), tmp_path / "config.json"
    assert len(rope_frequencies(read_family(path))[0]) == 4
    file.write_text(json.dumps(json.loads(file.read_text()) | {"partial_rotary_factor": 0.25}))
    with pytest.raises(InputError, match="rotary_dim=8"):
        read_family(path)


def test_fsdp_and_the_embedded_engine_do_not_round_the_routers_bias_as_transformers_would(tmp_path):
    path, name = recent.save_case(tmp_path / "model", "minimax-m2"), "model.layers.1.{}.e_score_correction_bias"
    wanted, options = recent.stored(path)[name.format("block_sparse_moe")], sharded(path, 1, model=BF16)
    with mock.patch.object(AutoFamily, "stays_fp32", return_value=False), MegatronWorker(options) as earlier:
        assert weights(earlier)[name.format("block_sparse_moe")].dtype == torch.bfloat16
        earlier.save_checkpoint(tmp_path / "earlier")
    engine = EmbeddedEngine(path, device="cpu")
    assert engine._model.get_buffer(name.format("mlp")).equal(wanted)
    with MegatronWorker(options) as worker:
        worker.update_weights(engine)
        assert engine._model.get_buffer(name.format("mlp")).equal(wanted)
        assert len(engine.generate([[4, 9]], max_new_tokens=2, stop_token_ids=[])[0][0].tokens) == 2
        worker.load_checkpoint(tmp_path / "earlier")
