"""Several hosts on one machine, each with its own network, name, processes, /run and /dev/shm. They share all else.

Their network reaches nothing but each other. The namespaces have no names, and last only while this process holds a
pipe open, so nothing of them outlives the tests.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

# As on Debian and Ubuntu, a host's own name leads to loopback. As with Docker, every host's first interface has the
# same address. A program that takes either for its address cannot be reached.
_BOOT = """\
set -e
hostname "$1"
mount -t tmpfs none /run && mount -t tmpfs none /dev/shm && mkdir /run/tmp
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n%s' "$1" "$2" > /run/hosts && mount --bind /run/hosts /etc/hosts
printf 'passwd: files\\ngroup: files\\nhosts: files\\n' > /run/nsswitch && mount --bind /run/nsswitch /etc/nsswitch.conf
ip link set lo up
ip link add decoy type bridge && ip address add 198.51.100.1/24 dev decoy && ip link set decoy up
echo up
read -r || true
"""
_NAMESPACES = ["--net", "--uts", "--mount", "--ipc"]
_ABOUT_THIS_MACHINE = ("SLURM", "SBATCH_", "SQUEUE_", "SCANCEL_", "SINFO_", "GLOO_", "NCCL_")


def require(*programs):
    """Skip the test on a machine that cannot run it, unless .ci/run has promised that this one can."""
    lacking = [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]
    if lacking:
        reason = f"This test needs {', '.join(lacking)} on PATH. .ci/run names Debian's packages."
    elif subprocess.run(["unshare", *_NAMESPACES, "true"], capture_output=True, timeout=60).returncode:
        reason = "This test makes network namespaces, which needs root."
    else:
        return
    (pytest.fail if os.getenv("REQUIRE_NAMESPACES") else pytest.skip)(reason)


class Host:
    def __init__(self, name, addresses, cleanup):
        self.name, self.address, self._cleanup = name, addresses[name], cleanup
        others = "".join(f"{address} {other}\n" for other, address in addresses.items() if other != name)
        command = ["unshare", *_NAMESPACES, "--pid", "--fork", "--mount-proc", "bash", "-c", _BOOT, "-", name, others]
        self._init = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._started = []
        cleanup.callback(self._halt)
        assert self._init.stdout.readline() == "up\n"
        self.pid = self._init.pid

    def enter(self, cwd="/"):
        """Return the words that run a command on this host."""
        pids = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        unset = [f"--unset={name}" for name in os.environ if name.startswith(_ABOUT_THIS_MACHINE)]
        environment = ["env", f"--chdir={cwd}", *unset, "TMPDIR=/run/tmp"]
        return ["nsenter", f"--target={self.pid}", *_NAMESPACES, pids, *environment]

    def run(self, *command, cwd="/", timeout=120):
        done = subprocess.run([*self.enter(cwd), *command], capture_output=True, text=True, timeout=timeout)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def start(self, *command, log, cwd="/"):
        with log.open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._started.append(subprocess.Popen([*self.enter(cwd), *command], **streams))
        return self._started[-1]

    def commands(self):
        """Return the command line of each of its processes."""
        script = "for file in /proc/[0-9]*/cmdline; do tr '\\0\\n' '  ' < $file; echo; done 2> /dev/null"
        return [line for line in self.run("bash", "-c", script).splitlines() if line and "/cmdline" not in line]

    def _halt(self):
        self._init.communicate(timeout=120)  # the kernel ends the host's other processes with its first
        for process in self._started:
            process.wait(120)


@contextmanager
def hosts(*names):
    """Yield the hosts, joined by a switch on the first. Their interfaces have different names."""
    addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
    with ExitStack() as cleanup:
        first, *others = made = [Host(name, addresses, cleanup) for name in names]
        # Outside the host's process namespace, where the other hosts' process ids mean nothing.
        ip = ["nsenter", f"--target={first.pid}", "--net", "ip", "link"]
        subprocess.run([*ip, "add", f"on-{first.name}", "type", "bridge"], check=True, timeout=60)
        for host in others:
            cable = f"add to-{host.name} up master on-{first.name} type veth peer on-{host.name} netns {host.pid}"
            subprocess.run([*ip, *cable.split()], check=True, timeout=60)
        for host in made:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", f"on-{host.name}")
            host.run("ip", "link", "set", f"on-{host.name}", "up")
        yield made
