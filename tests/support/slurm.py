"""A real Slurm on hosts of the tests' own: a login host with the controller, and nodes that declare 8 GPUs each."""

import re
import secrets
import shutil
import time
from contextlib import contextmanager

from tests.support.hosts import hosts, require
from tests.support.launchers import LAUNCHERS, path_with

SCRIPT = "qwen3-30b-a3b-64gpu.sh"
CONFIG = """\
ClusterName=tests
SlurmctldHost=login({controller})
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=1024
GresTypes=gpu
SlurmdParameters=config_overrides
MessageTimeout=60
# A requeued job waits until its credential has expired, and then for the scheduler's next pass.
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=1,batch_sched_delay=0
# Otherwise only the launcher's own lines could turn these on.
JobRequeue=0
JobFileAppend=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
PartitionName=all Nodes=ALL Default=YES GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
NODE = "NodeName={node.name} NodeAddr={node.address} Features={node.name} CPUs=2 RealMemory={memory} Gres=gpu:8\n"
MEMORY = {"node1": 15 * 1024, "node2": 14 * 1024}  # in MiB


class Slurm:
    def __init__(self, folder, login, nodes):
        self.folder, self.login, self.nodes = folder, login, nodes
        self.variable = f"SLURM_CONF={folder / 'slurm.conf'}"

    def run(self, *command, cwd="/"):
        return self.login.run(self.variable, *command, cwd=cwd).strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job))[1]

    def processes(self):
        return {(node.name, command) for node in self.nodes for command in node.commands()}

    def wait_until(self, condition, *logs, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            files = [*self.folder.glob("*.log"), *logs]
            assert time.monotonic() < deadline, "\n".join(file.read_text() for file in files if file.exists())
            time.sleep(0.25)


class Job:
    """A copy of a shipped script, submitted for two nodes from another folder than its own."""

    def __init__(self, slurm, folder, *options, config="", variables=(), arguments=(), **scripts):
        self.slurm, self.folder, self.log = slurm, folder, folder / "slurm.out"
        script = shutil.copytree(LAUNCHERS, folder / "my launchers") / SCRIPT
        script.with_suffix(".yaml").write_text(config)
        submit = [f"PATH={path_with(folder, **scripts)}", *variables, "prlimit", "--nofile=1024:", "sbatch"]
        submit += ["--parsable", "--nodes=2", f"--output={self.log}", *options, script.relative_to(folder)]
        self.id = slurm.run(*submit, *arguments, cwd=folder)

    def __getitem__(self, name):
        return self.slurm.field(self.id, name)

    def wait_until(self, condition, seconds=120):
        self.slurm.wait_until(condition, self.log, seconds=seconds)

    def wait_for(self, name, seconds=120):
        self.wait_until(lambda: (self.folder / name).exists() or self.has_ended(), seconds)
        assert (self.folder / name).exists(), self.log.read_text()

    def has_ended(self):
        return self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def outcome(self, seconds=120):
        self.wait_until(self.has_ended, seconds)
        return self["JobState"], self["ExitCode"], self["Restarts"]

    def warn(self):
        self.slurm.run("scancel", "--batch", "--signal=USR1", self.id)


@contextmanager
def slurm_cluster(folder):
    require("munged", "slurmctld", "slurmd", "sbatch")
    with hosts("login", *MEMORY) as (login, *nodes):
        lines = [NODE.format(node=node, memory=MEMORY[node.name]) for node in nodes]
        (folder / "slurm.conf").write_text("".join(lines) + CONFIG.format(controller=login.address))
        (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-7]\n")
        (folder / "key").write_bytes(secrets.token_bytes(128))
        slurm = Slurm(folder, login, nodes)
        for host in (login, *nodes):
            host.run("mkdir", "/run/munge", "/run/slurmctld", "/run/slurmd")
            host.run("bash", "-c", "for gpu in /run/gpu{0..7}; do mknod $gpu c 1 3; done")  # copies of /dev/null
            host.run("install", "--mode=600", folder / "key", "/run/key")
            files = [f"--{name}-file=/run/{name}" for name in ("key", "log", "pid", "seed")]
            host.run("munged", "--force", f"--origin={host.address}", *files)
            daemon = ["slurmctld", "-D"] if host is login else ["slurmd", "-D", "-N", host.name]
            host.start(slurm.variable, *daemon, log=folder / f"{host.name}.log")
        slurm.wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%t %D") == f"idle {len(nodes)}")
        yield slurm
