"""The KubeRay job's script, and its manifest's agreement with the config that it runs. No Kubernetes is involved."""

import os
import shlex
import subprocess
import time

from ruamel.yaml import YAML

from megatron_rl.trainer.config_file import read_config
from tests.support.launchers import LAUNCHERS, path_with

ROOT = LAUNCHERS.parents[1]
SPEC = YAML(typ="safe").load(ROOT / "examples/kuberay/rayjob.yaml")["spec"]
[WORKERS] = SPEC["rayClusterSpec"]["workerGroupSpecs"]
[CONTAINER] = WORKERS["template"]["spec"]["containers"]
TRAINER = "trap 'touch saving' USR1; touch training; until [[ -e saved ]]; do sleep 0.05; done; exit 75"


def test_the_job_has_the_gpus_of_its_config_and_can_resume():
    _, _, config, *overrides = shlex.split(SPEC["entrypoint"])
    assert config.endswith(f"-{WORKERS['replicas'] * CONTAINER['resources']['limits']['nvidia.com/gpu']}gpu.yaml")
    assert read_config(ROOT / config, overrides).checkpoint is not None


def test_a_pod_that_is_stopping_waits_until_the_trainer_has_saved_and_the_retry_trains_on(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = path_with(tmp_path, megatron_rl=TRAINER)

    def start(command, cluster):
        return subprocess.Popen(command, cwd=tmp_path, env={**os.environ, "PATH": path, "RAY_CLUSTER_NAME": cluster})

    def take(name):
        deadline = time.monotonic() + 60
        while not (tmp_path / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        (tmp_path / name).unlink()

    try:
        job = start(shlex.split(SPEC["entrypoint"]), "first")
        take("training")
        hooks = [start(CONTAINER["lifecycle"]["preStop"]["exec"]["command"], "first") for _ in range(2)]
        take("saving")
        assert [hook.poll() for hook in hooks] == [None, None]
    finally:
        (tmp_path / "saved").touch()
    assert [process.wait(60) for process in (job, *hooks)] == [75, 0, 0]
    assert start(shlex.split(SPEC["entrypoint"]), "second").wait(60) == 75
    assert not (tmp_path / "saving").exists()
