"""Check that a change leaves the CPU's gradients bit for bit those of another commit, in several layouts of four ranks.

Each side runs this file in a tree of its own, with the same helpers, and reads its gradients through the public API.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from torch import Tensor

from benchmarks.commits import run_in_tree

_TARGETS = ["q_a_proj", "o_proj", "gate_proj", "up_proj", "lm_head"]
_LORA = {"r": 4, "target_modules": _TARGETS, "init_lora_weights": False}
# The tiny model, the loss and the worker's options.
CASES = {
    "dense, TP 2, CP 2": ("qwen3-tied", "grpo", {"parallel": {"tp": 2, "cp": 2}}),
    "MoE, PP 2, EP 2": ("glm", "grpo", {"parallel": {"pp": 2, "dp": 2, "ep": 2}, "moe": {"aux_loss_coef": 0.1}}),
    "MoE in bf16, DP 4": ("granite", "grpo", {"parallel": {"dp": 4}, "model": {"dtype": "bfloat16"}}),
    "latent attention, LoRA, TP 2, DP 2": ("deepseek", "grpo", {"parallel": {"tp": 2, "dp": 2}, "lora": _LORA}),
    "distillation, TP 2, PP 2": ("llama", "gkd", {"parallel": {"tp": 2, "pp": 2}}),
    "critic, TP 2, DP 2": ("qwen2", "value", {"parallel": {"tp": 2, "dp": 2}, "model": {"head": "value"}}),
}


def gradients(models: Path) -> dict[str, dict[str, Tensor]]:
    from megatron_rl import MegatronWorker
    from megatron_rl.losses import GKDLoss, GRPOLoss, ValueLoss
    from tests.support.models import make_samples
    from tests.support.workers import config, step_gradient

    losses = {"grpo": GRPOLoss(kl_coef=0.1, entropy_coef=0.01), "gkd": GKDLoss(), "value": ValueLoss()}
    samples = [one.replace(returns=one.old_logprobs, old_values=one.rollout_logprobs) for one in make_samples()]
    found = {}
    for case, (model, loss, options) in CASES.items():
        with MegatronWorker(config(str(models / model), packing={"max_tokens": 24}, **options)) as worker:
            if loss == "gkd":
                worker.init_teacher_model(models / "qwen3-tied", offload=True)
            found[case] = step_gradient(worker, lambda: worker.train_step(samples, losses[loss]))[1]  # noqa: B023
    return found


def run_side(tree: Path, commit: str | None, models: Path) -> dict[str, dict[str, Tensor]]:
    program = (
        "import pathlib, sys, torch; from benchmarks.same_gradients import gradients;"
        "from tests.support.ranks import on_ranks; models = pathlib.Path(sys.argv[1]);"
        "torch.save(on_ranks(4, lambda: gradients(models))[0], 'gradients.pt')"
    )
    run_in_tree(tree, commit, "-c", program, models)
    return torch.load(tree / "gradients.pt")


def main() -> None:
    from tests.support.models import save_model

    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="what the working tree is compared with")
    commit = parser.parse_args().commit
    with tempfile.TemporaryDirectory() as name:
        models, before, after = (Path(name, part) for part in ("models", "before", "after"))
        for model, loss, _ in CASES.values():
            save_model(models / model, model, critic=loss == "value")
        theirs, ours = run_side(before, commit, models), run_side(after, None, models)
    changed = False
    for case in CASES:
        assert ours[case].keys() == theirs[case].keys(), f"{case}: the tensors have other names"
        assert any(gradient.any() for gradient in ours[case].values()), f"{case}: there is no gradient"
        differing = [name for name, gradient in ours[case].items() if not torch.equal(gradient, theirs[case][name])]
        print(f"{case}: {len(differing)} of {len(ours[case])} tensors differ", *differing[:3])
        changed |= bool(differing)
    sys.exit(changed)


if __name__ == "__main__":
    main()
