"""`megatron-rl train` with `device: cuda`, on two Ray actors and the embedded engine, each with a pretend GPU."""

import shutil
import subprocess
import sys

from safetensors.torch import load_file

from tests.support.models import save_model
from tests.support.runs import make_run_folder, read_metrics, save_tokenizer, untimed

OPTIONS = ["device=cuda", "model={path: moe, dtype: bfloat16}", "parallel={tp: 2, ep: 2}", "steps=6"]
OPTIONS += ["rollout.replay_routes=true", "rollout.prompts_per_step=3", "checkpoint={every: 2, keep_last: 2}"]
OPTIONS += ["reward.name=tests.support.rewards:small_numbers"]


def train(folder, into):
    command = [sys.executable, "-m", "tests.support.pretend_gpu.launch", "train", "run.yaml", *OPTIONS]
    done = subprocess.run([*command, f"output_dir={into}"], cwd=folder, capture_output=True, text=True, timeout=290)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_moe_learns_saves_and_resumes_to_the_same_weights(tmp_path):
    save_tokenizer(save_model(make_run_folder(tmp_path) / "moe", "moe"))
    train(tmp_path, "whole")
    lines = read_metrics(tmp_path / "whole")
    assert lines[-1]["reward/mean"] > lines[0]["reward/mean"] + 0.3
    assert [line["rollout/weight_version"] for line in lines] == list(range(6))
    assert all(line["logprob_gap/mean"] < 0.05 and "routing/mismatch" in line for line in lines)

    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.rmtree(max((resumed / "checkpoints").glob("step*")))
    assert "Resuming from" in train(tmp_path, "resumed")
    assert untimed(read_metrics(resumed)) == untimed(lines)
    [first], [second] = (list(folder.glob("*/*.safetensors")) for folder in (tmp_path / "whole", resumed))
    wanted, found = load_file(first), load_file(second)
    assert all(found[name].equal(tensor) for name, tensor in wanted.items())
