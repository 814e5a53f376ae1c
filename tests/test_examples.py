import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.runs import make_run_folder, read_metrics, torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed(name, output):
    return [float(value) for value in re.findall(rf"{name} (\S+)", output)]


def test_the_tiny_moe_learns(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / "tiny_moe.py"], cwd=tmp_path, text=True, timeout=280)
    rewards = printed("reward", output)
    assert rewards[-1] > rewards[0] + 0.3
    assert max(printed("sampler gap", output)) < 1e-4


def test_the_demo_trains_the_pretrained_model_from_the_hub(tmp_path):
    command = [Path(sys.executable).with_name("megatron-rl"), "train", "examples/demo.yaml", "steps=2"]
    subprocess.run([*command, f"output_dir={tmp_path}"], cwd=EXAMPLES.parent, check=True, timeout=550)
    lines = read_metrics(tmp_path)
    assert [line["step"] for line in lines] == [1, 2]
    assert max(line["logprob_gap/max"] for line in lines) < 1e-3
    assert max(line["reward/mean"] for line in lines) > 0
    assert (tmp_path / "model" / "model.safetensors").exists()


def test_dpo_widens_the_margin(tmp_path):
    model = make_run_folder(tmp_path) / "model"
    margins = printed(
        "margin", subprocess.check_output([sys.executable, EXAMPLES / "dpo.py", model], text=True, timeout=200)
    )
    assert margins[0] == 0
    assert all(earlier < later for earlier, later in pairwise(margins))


def test_someone_elses_loop_trains_alike_on_ray_and_under_torchrun(tmp_path):
    command = [EXAMPLES / "own_loop.py", make_run_folder(tmp_path) / "model"]
    on_ray = printed("grad norm", subprocess.check_output([sys.executable, *command], text=True, timeout=200))
    assert printed("grad norm", torchrun(tmp_path, *command)) == pytest.approx(on_ray, rel=1e-3)
    assert len(on_ray) == 5
    assert min(on_ray) > 0


def test_replaying_the_samplers_routes_narrows_the_gap():
    output = subprocess.check_output([sys.executable, EXAMPLES / "router_replay.py"], text=True, timeout=200)
    for name in ("mean gap", "max gap"):
        off, on = printed(name, output)
        assert 0 < on < off
