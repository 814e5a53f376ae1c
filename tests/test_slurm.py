"""The shipped launchers under a real Slurm, whose nodes are in separate network namespaces."""

import json

import psutil
import pytest

from tests.support.launchers import LAUNCHERS, NODE
from tests.support.models import save_model
from tests.support.runs import make_run_folder, read_metrics, save_tokenizer
from tests.support.slurm import SCRIPT, Job, slurm_cluster

pytestmark = pytest.mark.slow
TINY = """\
model: {path: moe, dtype: float32}
device: cpu
parallel: {dp: 2, ep: 2}
optimizer: {lr: 1e-2}
data: {path: prompts.jsonl}
rollout: {prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 4, replay_routes: true, function: plugin:rollout}
loss: {name: "plugin:Loss"}
checkpoint: {}
steps: 4
output_dir: out
"""
# A rank takes a whole node here, as it would take a GPU. Otherwise Ray would pack both onto one.
PLUGIN = """\
import asyncio, json, os, pathlib, resource, socket
import psutil
from megatron_rl.dispatch import cluster
from megatron_rl.losses import GRPOLoss

cluster._BUNDLES["cpu"] = {"CPU": 1}

class Loss(GRPOLoss):
    def forward(self, policy, batch):
        listening = [one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"]
        raylet = psutil.Process().parent()
        facts = {"listening": listening, "files": raylet.rlimit(resource.RLIMIT_NOFILE)[0]}
        pathlib.Path(f"rank-on-{socket.gethostname()}").write_text(json.dumps(facts))
        return super().forward(policy, batch)

async def rollout(episode, task):
    turn = await episode.generate()
    log = pathlib.Path("out/metrics.jsonl")
    if "SLURM_RESTART_COUNT" not in os.environ and log.exists() and log.read_text().count("\\n") == 2:
        pathlib.Path("stuck").touch()
        await asyncio.Event().wait()
    return episode.sample(reward=float(sum(turn.tokens)) / 100)
"""
# Stands for megatron-rl. At its first start it waits for the warning, and saves until the test lets it finish.
TRAINER = """\
[[ $1 == train && -z $SLURM_RESTART_COUNT ]] || exit 0
trap 'touch saving' USR1
trap '' TERM
touch training
until [[ -e saved ]]; do sleep 0.1; done
exit 75
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as started:
        yield started


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.run("scancel", "--user=root")
    cluster.run("scontrol", "update", "PartitionName=all", "State=UP")
    cluster.wait_until(lambda: not cluster.run("squeue", "--noheader"))


def hold_the_queue(slurm):
    """Running jobs go on, and no other starts."""
    slurm.run("scontrol", "update", "PartitionName=all", "State=DOWN")


@pytest.mark.timeout(1200)
def test_a_tiny_moe_on_two_nodes_meets_its_time_limit_is_requeued_and_trains_each_step_once(slurm, tmp_path):
    save_tokenizer(save_model(make_run_folder(tmp_path) / "moe", "moe"))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    before = slurm.processes()
    job = Job(slurm, tmp_path, config=TINY, variables=['RAY_OVERRIDE_RESOURCES={"CPU": 1}'], arguments=["seed=3"])
    job.wait_for("stuck", 500)  # in the third step's rollout, which never ends

    # The limit is brought forward only now, so that the machine's speed does not decide which step it meets. The
    # script asks for its warning 15 minutes ahead, and Slurm looks every 30 seconds.
    hold_the_queue(slurm)
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=15")
    job.wait_until(lambda: job["JobState"] not in ("RUNNING", "COMPLETING"), 200)
    assert (job["JobState"], job["Restarts"]) == ("PENDING", "1"), job.log.read_text()
    assert [path.name for path in tmp_path.glob("out/checkpoints/*")] == ["step-000002"]
    earlier = read_metrics(tmp_path / "out")
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=1:00:00", "StartTime=now")
    slurm.run("scontrol", "update", "PartitionName=all", "State=UP")

    assert job.outcome(500) == ("COMPLETED", "0:0", "1"), job.log.read_text()
    lines = read_metrics(tmp_path / "out")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert lines[:2] == earlier  # with their timings, so these steps were not trained again
    assert all(line["grad_norm"] > 0 and line["logprob_gap/max"] < 1e-4 for line in lines)
    assert (tmp_path / "out/model/config.json").exists()
    assert job.log.read_text().count("Ray is up on 2 nodes") == 2
    assert "Failed to determine local IP" not in job.log.read_text()
    for node in slurm.nodes:
        facts = json.loads((tmp_path / f"rank-on-{node.name}").read_text())
        facts["listening"].remove("::")  # Ray's own port, which asks for the token
        assert {address.removeprefix("::ffff:") for address in facts["listening"]} == {node.address}
        assert facts["files"] > 1024
    job.wait_until(lambda: slurm.processes() <= before)


@pytest.mark.parametrize("script", sorted(LAUNCHERS.glob("*gpu.sh")), ids=lambda script: script.stem)
def test_slurm_reads_each_scripts_own_options(slurm, tmp_path, script):
    job = slurm.run("sbatch", "--parsable", "--hold", "--nodes=2", script, cwd=tmp_path)
    wanted = {"OverSubscribe": "NO", "MinMemoryNode": "0", "Requeue": "1", "TimeLimit": "1-00:00:00"}
    assert {name: slurm.field(job, name) for name in wanted} == wanted
    assert slurm.field(job, "TresPerNode").endswith("gpu:8")


@pytest.mark.parametrize(("options", "gib"), [((), min(14, psutil.virtual_memory().total >> 30)), (("--mem=2G",), 2)])
def test_plan_gets_the_least_memory_that_a_node_has_for_the_job(slurm, tmp_path, options, gib):
    job = Job(slurm, tmp_path, *options, arguments=["a=b.sh c"], megatron_rl="printf '%s\\n' \"$@\" > words; exit 1")
    assert job.outcome() == ("FAILED", "1:0", "0")
    config = str(tmp_path / "my launchers" / SCRIPT.replace(".sh", ".yaml"))
    words = (tmp_path / "words").read_text().splitlines()
    assert words == ["plan", config, "--nodes", "2", "--host-gib", str(gib), "a=b.sh c"]


def test_the_nodes_get_a_token_off_the_command_line_and_a_failed_run_is_not_requeued(slurm, tmp_path):
    trainer = '[[ $1 == plan ]] || { echo "$RAY_ADDRESS $RAY_AUTH_TOKEN" > given; exit 7; }'
    node = f'echo "$2 $(hostname)" >> places\n{NODE}'
    job = Job(slurm, tmp_path, variables=["NCCL_DEBUG=two words"], python=node, megatron_rl=trainer)
    assert job.outcome() == ("FAILED", "7:0", "0")
    assert (tmp_path / "places").read_text() == "head node1\njoin node2\n"
    address, token = (tmp_path / "given").read_text().split()
    assert (address, len(token)) == ("127.0.0.1:1", 64)
    assert token not in job.log.read_text() + (tmp_path / "calls").read_text()
    wanted = {f"RAY_AUTH_TOKEN={token}", "RAY_AUTH_MODE=token", "NCCL_DEBUG=two words"}
    assert wanted <= set((tmp_path / "input-join").read_text().splitlines())


def test_the_head_is_the_node_on_which_slurm_runs_the_script(slurm, tmp_path):
    node = f'echo "$2 $(hostname)" >> places\n{NODE}'
    job = Job(slurm, tmp_path, "--constraint=node1|node2", "--batch=node2", python=node, megatron_rl="true")
    assert job.outcome() == ("COMPLETED", "0:0", "0")
    assert (tmp_path / "places").read_text() == "head node2\njoin node1\n"


def test_a_warning_before_training_ends_the_job_and_says_why(slurm, tmp_path):
    job = Job(slurm, tmp_path, python="touch starting; cat > /dev/null", megatron_rl="touch $1")
    job.wait_for("starting")
    job.warn()
    assert job.outcome() == ("FAILED", "1:0", "0")
    assert "training has not begun" in job.log.read_text()
    assert not (tmp_path / "train").exists()


def test_a_job_that_is_cancelled_while_it_saves_stays_cancelled(slurm, tmp_path):
    job = Job(slurm, tmp_path, python=NODE, megatron_rl=TRAINER)
    job.wait_for("training")
    job.warn()
    job.wait_for("saving")
    slurm.run("scancel", job.id)
    (tmp_path / "saved").touch()
    state, _, restarts = job.outcome()
    assert (state, restarts) == ("CANCELLED", "0")
    assert "Asking Slurm to requeue" in job.log.read_text()


def test_the_task_that_has_its_arrays_id_requeues_itself_alone(slurm, tmp_path):
    trainer = f"if ((SLURM_JOB_ID != SLURM_ARRAY_JOB_ID)); then sleep 600; fi\n{TRAINER}"
    node = 'echo 127.0.0.1:1 > "$3/address"; echo yes > "$3/ready"; cat > /dev/null'
    job = Job(slurm, tmp_path, "--array=0-1", "--nodes=1", python=node, megatron_rl=trainer)
    array, job.id = job.id, f"{job.id}_1"
    job.wait_for("training")
    hold_the_queue(slurm)
    (tmp_path / "saved").touch()
    job.wait_until(lambda: job["Restarts"] == "1")
    assert [slurm.field(f"{array}_0", name) for name in ("JobState", "Restarts")] == ["RUNNING", "0"]


@pytest.mark.large
def test_a_preempted_job_saves_in_its_grace_time_and_runs_again(slurm, tmp_path):
    job = Job(slurm, tmp_path, python=NODE, megatron_rl=TRAINER)
    job.wait_for("training")
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=touch urgent", cwd=tmp_path)
    job.wait_for("saving")
    assert not (tmp_path / "urgent").exists()
    (tmp_path / "saved").touch()
    assert job.outcome() == ("COMPLETED", "0:0", "1")
    assert (tmp_path / "urgent").exists()
