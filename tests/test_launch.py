"""The shared launcher without Slurm. ssh is a script of the test's own, and every node is on loopback."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time

import psutil
import pytest

from megatron_rl.trainer.config_file import read_config
from tests.support.launchers import BIN, LAUNCHERS, NODE, path_with
from tests.support.models import save_model
from tests.support.runs import make_run_folder, read_metrics, save_tokenizer

# Like the real one, it starts from another folder and a bare environment.
SSH = 'cd / && exec env -i bash -c "${@: -1}"'
# A rank takes a whole node here, as it would take a GPU. Otherwise Ray would pack both onto one.
PLUGIN = """\
import ray
from megatron_rl.dispatch import cluster
from megatron_rl.losses import GRPOLoss

cluster._BUNDLES["cpu"] = {"CPU": 1}

class Loss(GRPOLoss):
    def forward(self, policy, batch):
        open(f"node-{ray.get_runtime_context().get_node_id()}", "w").close()
        return super().forward(policy, batch)
"""
# Every Python process notes where it connects and what it looks up, and refuses anything beyond this machine.
WATCH = """\
import os, socket, sys

def watch(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = str(arguments[1][0] if event == "socket.connect" else arguments[0])
        local = host.startswith("127.") or host in ("localhost", "::1", "None", socket.gethostname())
        with open(os.path.join(os.path.dirname(__file__), "contacts"), "a") as contacts:
            contacts.write("local\\n" if local else f"{host}\\n")
        if not local:
            raise OSError(f"{host} is not on this machine")

sys.addaudithook(watch)
"""
# Stands for the trainer. After SIGTERM it needs an actor on each node, which it started before.
SAVES_ON_RAY = """\
import pathlib, signal, sys, threading, time
import ray

@ray.remote(num_cpus=1)
class Rank:
    def node(self):
        return ray.get_runtime_context().get_node_id()

ray.init()
ranks, stopping = [Rank.remote() for _ in range(2)], threading.Event()
ray.get([rank.node.remote() for rank in ranks])
signal.signal(signal.SIGTERM, lambda *_: stopping.set())
pathlib.Path("training").touch()
stopping.wait(100)
time.sleep(3)
pathlib.Path("saved").write_text(" ".join(ray.get([rank.node.remote() for rank in ranks], timeout=30)))
sys.exit(75)
"""


@pytest.fixture
def launch(tmp_path):
    """`launch(arguments, name=script, ...)` starts the launcher with those scripts first on its PATH."""
    started = []

    def start(arguments, variables=(), **scripts):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        environment |= {"PATH": path_with(tmp_path, **scripts), **dict(variables)}
        with (tmp_path / "log").open("w") as log:
            command = [LAUNCHERS / "launch.sh", "run.yaml", *shlex.split(arguments)]
            started.append(psutil.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log))
        return started[-1]

    yield start
    for launcher in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*launcher.children(recursive=True), launcher]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def test_the_launchers_pass_shellcheck():
    subprocess.run([BIN / "shellcheck", *LAUNCHERS.parent.glob("*/*.sh")], check=True, timeout=60)


@pytest.mark.large  # in CI, test_slurm.py trains on two nodes
def test_a_tiny_moe_trains_on_two_ray_nodes_that_stay_on_loopback_and_are_gone_afterwards(tmp_path, launch):
    save_tokenizer(save_model(make_run_folder(tmp_path) / "moe", "moe"))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    options = "model.path=moe parallel.dp=2 parallel.ep=2 rollout.replay_routes=true loss.name=plugin:Loss"
    options += " reward.name=tests.support.rewards:small_numbers"
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    variables = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    launcher = launch(f"--hosts 127.0.0.1,127.0.0.2 {options}", variables, ssh=SSH)
    commands, addresses, deadline = {}, set(), time.monotonic() + 280
    while launcher.poll() is None:
        assert time.monotonic() < deadline, (tmp_path / "log").read_text()
        for process in launcher.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is just ending
                commands[process] = " ".join(process.cmdline()) or commands.get(process, "")
                addresses |= {end.ip for one in process.net_connections() for end in (one.laddr, one.raddr) if end}
        time.sleep(1)

    assert launcher.returncode == 0, (tmp_path / "log").read_text()
    lines = read_metrics(tmp_path / "out")
    assert [line["step"] for line in lines] == [1, 2]
    assert all(line["grad_norm"] > 0 and line["logprob_gap/max"] < 1e-4 for line in lines)
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert set((tmp_path / "contacts").read_text().split()) == {"local"}
    assert sum(command.split(" ")[0].endswith("/raylet") for command in commands.values()) == 2
    assert not [command for command in commands.values() if "dashboard/dashboard.py" in command]
    wait_until(lambda: not alive(commands))


@pytest.mark.parametrize("config", sorted(LAUNCHERS.glob("*.yaml")), ids=lambda config: config.stem)
def test_a_script_asks_slurm_for_the_gpus_of_its_config_and_can_resume_when_requeued(config):
    """tests/plan/test_jobs.py checks that the config takes the GPUs in its name."""
    words = " ".join(re.findall(r"^#SBATCH (.*)", config.with_suffix(".sh").read_text(), re.M)).split()
    options = dict(word.partition("=")[::2] for word in words)
    assert config.stem.endswith(f"-{int(options['--nodes']) * int(options['--gpus-per-node'])}gpu")
    assert {"--exclusive", "--mem=0", "--requeue", "--open-mode=append"} <= set(words)
    assert options["--signal"].startswith("B:USR1@")
    assert read_config(config).checkpoint is not None


@pytest.mark.parametrize(("given", "gib"), [("", 2), ("--host-gib 500", 500)])
def test_plan_gets_the_memory_of_the_smallest_host_unless_the_user_states_it(tmp_path, launch, given, gib):
    ssh = "if [[ $4 == b ]]; then echo 'MemTotal: 2097152 kB'; else echo 'MemTotal: 999999999 kB'; fi"
    launch(f"--hosts a,b,c --gpu-gib 141 {given}", ssh=ssh, megatron_rl='echo "$*" > calls; exit 1').wait(60)
    assert (tmp_path / "calls").read_text() == f"plan run.yaml --nodes 3 --gpu-gib 141 --host-gib {gib}\n"


@pytest.mark.parametrize(("variables", "value"), [({}, "0"), ({"TORCH_DIST_USE_NCCL2": "1"}, "1")])
def test_torchs_eager_nccl_backend_is_off_unless_the_user_chose_it(tmp_path, launch, monkeypatch, variables, value):
    monkeypatch.delenv("TORCH_DIST_USE_NCCL2", raising=False)
    trainer = 'echo "$TORCH_DIST_USE_NCCL2" > trainer'
    assert launch("--hosts localhost,localhost", variables, python=NODE, megatron_rl=trainer).wait(60) == 0
    assert (tmp_path / "trainer").read_text() == f"{value}\n"
    for role in ("head", "join"):
        assert f"TORCH_DIST_USE_NCCL2={value}" in (tmp_path / f"input-{role}").read_text().splitlines()


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_the_nodes_end_with_the_launcher_and_after_a_trainer_that_saves(tmp_path, launch, sent):
    trainer = "trap 'sleep 0.3; cat input-* > saved; exit' TERM; touch training; for _ in {1..30}; do sleep 0.1; done"
    launcher = launch("--hosts localhost,localhost", python=NODE, megatron_rl=f"[[ $1 == plan ]] || {{ {trainer}; }}")
    wait_until((tmp_path / "training").exists)
    children = launcher.children(recursive=True)
    launcher.send_signal(sent)
    wait_until(lambda: not alive([launcher, *children]))
    assert "RAY_AUTH_MODE" in (tmp_path / "input-join").read_text()
    if sent == signal.SIGTERM:  # a node writes its input only when it ends
        assert (tmp_path / "saved").read_text() == ""


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_each_signal_reaches_the_trainer_once_and_its_status_is_the_launchers(tmp_path, launch, sent):
    trainer = "trap 'echo TERM >> signals' TERM; touch signals; until [[ -e saved ]]; do sleep 0.05; done; exit 75"
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell cannot trap what it starts ignoring
    launcher = launch("--hosts localhost,localhost", python=NODE, megatron_rl=f"[[ $1 == plan ]] || {{ {trainer}; }}")
    signal.signal(signal.SIGINT, handler)
    wait_until((tmp_path / "signals").exists)
    for count in (1, 2):
        time.sleep(0.7)  # in which no copy may follow
        launcher.send_signal(sent)
        wait_until(lambda count=count: (tmp_path / "signals").read_text() == "TERM\n" * count)
    (tmp_path / "saved").touch()
    assert launcher.wait(60) == 75
    assert (tmp_path / "signals").read_text() == "TERM\n" * 2


def test_after_sigterm_to_every_process_the_ray_nodes_last_until_the_trainer_has_saved(tmp_path, launch):
    (tmp_path / "trainer.py").write_text(SAVES_ON_RAY)
    variables = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    trainer = "[[ $1 == plan ]] || exec python trainer.py"
    launcher = launch("--hosts 127.0.0.1,127.0.0.2", variables, ssh=SSH, megatron_rl=trainer)
    wait_until(lambda: (tmp_path / "training").exists() or launcher.poll() is not None, 200)
    assert launcher.poll() is None, (tmp_path / "log").read_text()
    processes = [launcher, *launcher.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert launcher.wait(120) == 75, (tmp_path / "log").read_text()
    assert len(set((tmp_path / "saved").read_text().split())) == 2
    wait_until(lambda: not alive(processes))


@pytest.mark.parametrize("job", sorted(LAUNCHERS.glob("*.yaml")), ids=lambda job: job.stem)
@pytest.mark.parametrize(("override", "status"), [("eval.data.path=held_out", 2), ("data.path=mine.jsonl", 0)])
def test_a_job_trains_only_on_data_that_the_user_names(tmp_path, launch, job, override, status):
    (tmp_path / "run.yaml").write_text(job.read_text())
    launcher = launch(f"--hosts localhost,localhost {override}", python=NODE, megatron_rl="touch $1")
    assert launcher.wait(60) == status
    assert (tmp_path / "train").exists() == (tmp_path / "calls").exists() == (status == 0)
    assert ("Add data.path=" in (tmp_path / "log").read_text()) == (status == 2)


def test_bash_reads_a_printed_command_as_the_words_that_were_given(tmp_path, launch):
    words = ["a=Say $(date); it's `b` \\ *", "b=two\nlines\x1b[2J\n", "c=", "d=[1, 2]", "e=é http://a/b mail c@d"]
    assert launch(f"--dry-run {shlex.join(words)}", megatron_rl="true").wait(60) == 0
    printed = (tmp_path / "log").read_text()
    assert "\x1b" not in printed
    script = f"megatron-rl() {{ printf '%s\\0' \"$@\"; }}\n{printed.splitlines()[-1]}"
    read = subprocess.check_output(["bash", "-c", script], text=True, timeout=60)
    assert read.split("\0") == ["train", "run.yaml", *words, ""]


@pytest.mark.parametrize(
    ("word", "kept"),
    [
        ("rollout.sglang.urls=['http://me:hidden@one:1', 'http://two:2','http://you:a@hidden@three:3']", "two:2"),
        ("rollout.sglang.urls=[http://one:1,https://hidden@two:2]", "one:1"),
        ("rollout.sglang.urls=[http://me:a/hidden@one:1]", "one:1"),
        ("teacher.sglang.urls=[me:hidden@one:1]", "one:1"),
        ("rollout.sglang.flags.api_key=hidden", "api_key"),
        ("rollout.sglang.flags={admin-api-key: 'a, hidden', tp: 2}", "tp: 2"),
        ("data.path=https://one/rows?token=hidden", "one/rows"),
        ("--url=http://me:hidden@one", "is not an option"),
    ],
)
def test_no_secret_is_printed(tmp_path, launch, word, kept):
    launch(f"--dry-run {shlex.quote(word)}", megatron_rl="true").wait(60)
    assert "hidden" not in (tmp_path / "log").read_text()
    assert kept in (tmp_path / "log").read_text()


def test_a_dry_run_plans_and_starts_nothing(tmp_path, launch):
    record = 'echo "${0##*/} $*" >> calls'
    assert launch("--dry-run --hosts a,b,c", python=record, ssh=record, megatron_rl=record).wait(60) == 0
    assert (tmp_path / "calls").read_text() == "megatron-rl plan run.yaml --nodes 3\n"
    assert (tmp_path / "log").read_text().count("ssh -T") == 2


@pytest.mark.parametrize(
    ("arguments", "plan", "message"),
    [
        ("--hosts localhost", "echo No room; exit 2", "No room"),
        ("--hosts localhost,b", "true", "No command can be run on b"),
        ("--hosts localhost,b --host-gib 9", "true", "The Ray node on b did not start"),
        ("--hosts a,b,a", "true", "a is listed twice"),
        ("--hosts a,,b", "true", "'' is not a host name"),
        ("--hosts", "true", "--hosts needs a value"),
        ("--dryrun", "true", "--dryrun is not an option"),
    ],
)
def test_a_failure_before_training_is_named(tmp_path, launch, arguments, plan, message):
    trainer = f"if [[ $1 == plan ]]; then {plan}; else touch trained; fi"
    assert launch(arguments, python=NODE, ssh="exit 255", megatron_rl=trainer).wait(60) == 2
    assert message in (tmp_path / "log").read_text()
    assert not (tmp_path / "trained").exists()
