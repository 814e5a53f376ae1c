"""Mamba-2 in the layouts and forms that `tests/families` does not reach."""

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support import recent, reference
from tests.support.ranks import on_ranks
from tests.support.recent import nemotron_h
from tests.support.workers import config, train_once, weights

SAMPLES = recent.tree_samples()
pytestmark = [pytest.mark.slow, pytest.mark.large]


@pytest.mark.parametrize(
    ("changes", "sections", "samples"),
    [
        ({"n_groups": 4}, {"parallel": {"tp": 4}}, SAMPLES),
        ({}, {"parallel": {"tp": 2, "sequence_parallel": False}}, SAMPLES),
        ({}, {"parallel": {"cp": 4}}, SAMPLES),
        ({}, {"parallel": {"cp": 3}}, SAMPLES),
        ({"n_groups": 1, "mamba_num_heads": 6}, {"parallel": {"cp": 4}}, SAMPLES),
        ({"use_conv_bias": False, "conv_kernel": 2}, {"packing": {"share_prefixes": False}}, SAMPLES),
        ({}, {"parallel": {"dp": 2, "cp": 2}}, SAMPLES[-1:]),
    ],
    ids=["tp4", "tp2-without-sp", "cp4", "cp3", "cp4-over-six-heads", "unshared-without-bias", "an-idle-dp-rank"],
)
def test_gradients_match_transformers(tmp_path, monkeypatch, changes, sections, samples):
    case = nemotron_h.CASES["nemotron-h"]._replace(
        config=lambda: nemotron_h.config("M-M*-", **{"n_groups": 2} | changes)
    )
    monkeypatch.setitem(nemotron_h.CASES, "nemotron-h", case)
    path = recent.save_case(tmp_path, "nemotron-h")
    options = config(path, **sections)
    _, found = on_ranks(options.parallel.world_size, lambda: train_once(options, samples, GRPOLoss()))[0]
    error, tensor = recent.worst_error(found, recent.gradient("nemotron-h", path, samples, torch.float64))
    print(f"{error:.1e} in {tensor}")
    assert error <= reference.TOLERANCE


def test_the_fp32_tensors_of_a_bf16_release_stay_whole_and_train(tmp_path):
    path = recent.save_case(tmp_path / "model", "nemotron-3")
    ends = ("A_log", ".D", "gate.weight", "e_score_correction_bias")
    stored = {name: one if name.endswith(ends) else one.bfloat16() for name, one in recent.stored(path).items()}
    save_file(stored, f"{path}/model.safetensors", {"format": "pt"})
    first, second = (
        config(path, model={"dtype": "bfloat16"}, optimizer={"lr": 0.01}, parallel=layout)
        for layout in ({"dp": 2, "ep": 2}, {"tp": 2})
    )

    def run():
        with MegatronWorker(first) as worker:
            worker.save_hf(tmp_path / "again")
            worker.train_step(SAMPLES, GRPOLoss())
            worker.save_checkpoint(tmp_path / "saved")
            trained = weights(worker)
        with MegatronWorker(second) as worker:
            worker.load_checkpoint(tmp_path / "saved")
            return trained, weights(worker)

    trained, resumed = on_ranks(2, run)[0]
    torch.testing.assert_close(recent.stored(tmp_path / "again"), stored, rtol=0, atol=0)
    torch.testing.assert_close(resumed, trained, rtol=0, atol=0)
    assert [name for name in trained if name.endswith(ends[:3]) and trained[name].equal(stored[name])] == []
