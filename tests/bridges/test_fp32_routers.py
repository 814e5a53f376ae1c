"""transformers keeps the routers of DeepSeek and GLM in fp32, and so saves them so in a bf16 model."""

from unittest import mock

import pytest
import torch
import transformers

from megatron_rl import MegatronWorker
from megatron_rl.bridges.sigmoid_moe import SigmoidMoE
from megatron_rl.losses import GRPOLoss
from tests.checkpoint.test_resume import stored
from tests.support import recent
from tests.support.models import make_samples, save_with_fp32_routers
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

BF16, EXACT = {"dtype": "bfloat16"}, {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("name", ["deepseek", "glm"])
def test_the_routers_and_their_biases_are_not_rounded(tmp_path, name):
    path = save_with_fp32_routers(tmp_path, name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).state_dict()
    with MegatronWorker(config(path, model=BF16)) as worker:
        ours = weights(worker)
    torch.testing.assert_close(ours, recent.stored(path), **EXACT)
    for key in ("model.layers.1.mlp.gate.weight", "model.layers.1.mlp.gate.e_score_correction_bias"):
        assert not ours[key].equal(ours[key].bfloat16().float())
        torch.testing.assert_close(ours[key], theirs[key], **EXACT)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dp", [1, 3])
def test_a_checkpoint_with_rounded_routers_resumes_from_their_master_weights(tmp_path, dp):
    path = save_with_fp32_routers(tmp_path / "model", "glm")
    options = config(path, model=BF16, optimizer={"lr": 1e-4}, parallel={"dp": dp})

    def run():
        with mock.patch.object(SigmoidMoE, "fit_to"), MegatronWorker(options) as earlier:
            earlier.train_step(make_samples(), GRPOLoss())
            earlier.save_checkpoint(tmp_path / "earlier")
        with MegatronWorker(options) as worker:
            worker.load_checkpoint(tmp_path / "earlier")
            worker.save_checkpoint(tmp_path / "again")
            return worker.train_step(make_samples(), GRPOLoss())["skipped_step"]

    assert on_ranks(dp, run) == [0] * dp
    wanted = stored(tmp_path / "earlier")
    for layer in (1, 2, 3):
        router = f"decoder.layers.{layer}.mlp.router.weight"
        assert wanted[f"weights/{router}"].dtype == torch.bfloat16
        wanted[f"weights/{router}"] = wanted.pop(f"master/{router}")
    torch.testing.assert_close(stored(tmp_path / "again"), wanted, **EXACT)
