"""What MiniMax-M2's published files have that `save_pretrained` does not write."""

import json

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl import InputError, MegatronWorker
from megatron_rl.bridges import read_family
from megatron_rl.bridges.rope import rope_frequencies
from tests.support import recent
from tests.support.workers import config


def test_routers_in_fp32_stay_so_in_a_bf16_model(tmp_path):
    path = recent.save_case(tmp_path / "model", "minimax-m2")
    wide = ("gate.weight", "e_score_correction_bias")
    given = {name: one if name.endswith(wide) else one.bfloat16() for name, one in recent.stored(path).items()}
    save_file(given, f"{path}/model.safetensors", {"format": "pt"})
    with MegatronWorker(config(path, model={"dtype": "bfloat16"})) as worker:
        worker.save_hf(tmp_path / "again")
    torch.testing.assert_close(recent.stored(tmp_path / "again"), given, rtol=0, atol=0)


def test_rotary_dim_says_how_much_is_rotated_and_nothing_may_contradict_it(tmp_path):
    path, file = recent.save_case(tmp_path, "minimax-m2"), tmp_path / "config.json"
    assert len(rope_frequencies(read_family(path))[0]) == 4
    file.write_text(json.dumps(json.loads(file.read_text()) | {"partial_rotary_factor": 0.25}))
    with pytest.raises(InputError, match="rotary_dim=8"):
        read_family(path)
