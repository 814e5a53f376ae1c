"""The memory that a process may use, read from files such as the kernel has for a container or a Slurm job."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from megatron_rl.host_memory import cgroup_limit, free_memory


def make_cgroups(root, own, files):
    for name, text in (
        {"proc/self/cgroup": own} | {f"sys/fs/cgroup/{name}": one for name, one in files.items()}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("own", "files", "limit"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "500", "slurm/job/step/memory.max": "max"}, 500),
        ("0::/", {"memory.max": "900", "memory.high": "700"}, 700),
        ("5:cpu:/a\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": "300"}, 300),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "200"}, 200),
        ("0::/mine", {"other/memory.max": "1"}, sys.maxsize),
    ],
    ids=["slurm-v2", "container-v2", "slurm-v1", "container-v1", "none"],
)
def test_the_tightest_limit_of_the_enclosing_cgroups_counts(tmp_path, own, files, limit):
    assert cgroup_limit(make_cgroups(tmp_path, own, files)) == limit


V2 = {"job/memory.current": 990, "job/memory.stat": "anon 300\nshmem 90\nactive_file 100\ninactive_file 500"}
V1 = {"memory/memory.usage_in_bytes": 990, "memory/memory.stat": "total_active_file 100\ntotal_inactive_file 500"}


@pytest.mark.parametrize(
    ("own", "files", "free"),
    [
        ("0::/job/step", V2 | {"job/memory.max": 1000, "job/step/memory.max": "max"}, 950 - 390),
        ("4:memory:/", V1 | {"memory/memory.limit_in_bytes": 1000}, 950 - 390),
        ("0::/job", V2 | {"job/memory.max": 9000}, 6000 - 500),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 6000 - 500),
    ],
    ids=["v2", "v1", "host-is-fuller", "no-limit"],
)
def test_free_memory_stays_below_every_limit_and_counts_cached_files_as_free(tmp_path, monkeypatch, own, files, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10_000, available=6000))
    assert free_memory(make_cgroups(tmp_path, own, files)) == pytest.approx(free, abs=1)
