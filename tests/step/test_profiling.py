"""What a profile holds, and which ranks record it."""

import gzip
import json

import pytest

from megatron_rl import InputError, MegatronWorker
from megatron_rl.losses import GRPOLoss
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config


def operators_within(trace, label):
    events = [one for one in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"] if one["ph"] == "X"]
    [span] = [one for one in events if one["name"] == label]
    return {one["name"] for one in events if span["ts"] < one["ts"] < span["ts"] + span["dur"]}


def test_one_rank_of_each_stage_records_forward_backward_and_optimizer(tiny, tmp_path):
    options = config(tiny("llama"), parallel={"pp": 2, "dp": 2}, optimizer={"name": "adamw", "lr": 1e-3})
    (tmp_path / "file").touch()

    def run():
        with MegatronWorker(options) as worker:
            with pytest.raises(InputError, match="cannot be written"):  # on the ranks that record nothing too
                worker.start_profile(tmp_path / "file")
            for name, ranks in (("stages", None), ("chosen", [1])):
                worker.start_profile(tmp_path / name, ranks=ranks)
                worker.train_step(make_samples()[:4], GRPOLoss())
                worker.stop_profile()
            return worker.parallel_info

    infos = on_ranks(4, run)
    assert [path.name for path in (tmp_path / "chosen").iterdir()] == ["rank-1.json.gz"]
    traces = sorted((tmp_path / "stages").iterdir())
    assert [path.name for path in traces] == [f"rank-{one.rank}.json.gz" for one in infos if one.dp_rank == 0]
    for trace in traces:
        passes = operators_within(trace, "forward_backward")
        assert "aten::embedding" in passes or trace != traces[0]
        assert "aten::mm" in passes
        assert any(name.startswith("autograd::engine::evaluate_function") for name in passes)
        assert "Optimizer.step#AdamW.step" in operators_within(trace, "optimizer_step")


def test_calls_out_of_order_are_refused_and_shutdown_ends_a_profile(tiny, tmp_path):
    for _ in range(2):
        with MegatronWorker(config(tiny("llama"))) as worker:
            with pytest.raises(InputError, match="Call start_profile first"):
                worker.stop_profile()
            for ranks in ([1], [], 0, "0"):
                with pytest.raises(InputError, match="ranks from 0 to 0"):
                    worker.start_profile(tmp_path, ranks=ranks)
            worker.start_profile(tmp_path)
            with pytest.raises(InputError, match="Call stop_profile first"):
                worker.start_profile(tmp_path)
    assert not list(tmp_path.iterdir())
