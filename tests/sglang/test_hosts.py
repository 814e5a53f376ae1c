"""One replica across two hosts that have their own networks, names and /dev/shm, started by a launcher under Slurm."""

import pytest

from tests.support.models import save_model
from tests.support.runs import RUN, make_run_folder, read_metrics, save_tokenizer
from tests.support.servers import sglang_python
from tests.support.slurm import Job, slurm_cluster

pytestmark = [pytest.mark.sglang, pytest.mark.large, pytest.mark.timeout(1200)]
OPTIONS = ["model.path=moe", "parallel={dp: 2, ep: 2}", "rollout.replay_routes=true", "loss.name=plugin:Loss"]
OPTIONS += ["reward.name=tests.support.rewards:small_numbers"]
OPTIONS += ["rollout.sglang={tp: 2, verify: all, flags: {skip_tokenizer_init: true}}"]
# Each node has one CPU, and so room for one of the trainer's ranks and one of the replica's.
PLUGIN = """\
import pathlib, socket
import psutil
from megatron_rl.dispatch import cluster
from megatron_rl.losses import GRPOLoss

cluster._BUNDLES["cpu"] = {"CPU": 0.6}

class Loss(GRPOLoss):
    def forward(self, policy, batch):
        titles = ["".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"])]
        ranks = [title for title in titles if title.startswith("sglang::scheduler")]
        pathlib.Path(f"ranks-on-{socket.gethostname()}").write_text(str(len(ranks)))
        return super().forward(policy, batch)
"""


@pytest.mark.parametrize("option", ["colocate=false", "colocate=true", "attention_dp=2"])
def test_a_replica_across_two_hosts_is_verified_and_samples_on_policy(tmp_path, tmp_path_factory, option):
    save_tokenizer(save_model(make_run_folder(tmp_path) / "moe", "moe", intermediate_size=64))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    options = [*OPTIONS, f"rollout.sglang.python={sglang_python()}", f"rollout.sglang.{option}"]
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        before = slurm.processes()
        job = Job(slurm, tmp_path, config=RUN, variables=['RAY_OVERRIDE_RESOURCES={"CPU": 1}'], arguments=options)
        assert job.outcome(900) == ("COMPLETED", "0:0", "0"), job.log.read_text()
        job.wait_until(lambda: slurm.processes() <= before)
    assert [(tmp_path / f"ranks-on-{node.name}").read_text() for node in slurm.nodes] == ["1", "1"]
    lines = read_metrics(tmp_path / "out")
    assert [line["step"] for line in lines] == [1, 2]
    assert all(line["grad_norm"] > 0 and line["logprob_gap/max"] < 1e-4 for line in lines)
