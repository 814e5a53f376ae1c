"""A few whole RL steps of a tiny MoE: send the weights to the embedded engine, sample, grade and update."""

import tempfile
from statistics import fmean

import torch

from benchmarks.agreement import largest_error
from megatron_rl import MegatronWorker, Sample, WorkerConfig
from megatron_rl.advantages import group_advantages
from megatron_rl.losses import GRPOLoss
from megatron_rl.rollout import EmbeddedEngine
from tests.support.models import save_model

_PROMPTS, _STEPS, _LEAST_GAIN = [[3, 20, 31], [30, 4, 4, 17, 9]], 6, 0.3


def rl(device: str, dtype: str) -> float:
    """The reward must rise. Return the largest relative error of a step's log-probs against the sampler's."""
    rewards, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = save_model(folder, "moe")
        config = WorkerConfig(model={"path": path, "dtype": dtype}, optimizer={"lr": 1e-2}, device=device)
        engine = EmbeddedEngine(path, dtype=dtype, device=device)
        with MegatronWorker(config) as worker:
            for _ in range(_STEPS):
                worker.update_weights(engine)
                samples = _rollout(engine)
                scores = [float((sample.response < 10).float().mean()) for sample in samples]
                values = group_advantages(scores, [sample.group for sample in samples])
                ours, theirs = worker.compute_logps(samples), [sample.rollout_logprobs for sample in samples]
                worker.train_step([s.replace(advantages=a) for s, a in zip(samples, values, strict=True)], GRPOLoss())
                rewards.append(fmean(scores))
                errors.append(largest_error({"logprobs": torch.cat(ours)}, {"logprobs": torch.cat(theirs)})[0])
    if not rewards[-1] > rewards[0] + _LEAST_GAIN:
        raise RuntimeError(f"The reward went only from {rewards[0]:.2f} to {rewards[-1]:.2f} in {_STEPS} steps.")
    return max(errors)


def _rollout(engine: EmbeddedEngine) -> list[Sample]:
    groups = engine.generate(_PROMPTS, samples_per_prompt=12, max_new_tokens=4, stop_token_ids=[], return_routes=True)
    return [
        Sample(
            prompt=prompt,
            response=one.tokens,
            rollout_logprobs=one.logprobs,
            routed_experts=one.routed_experts,
            weight_version=one.weight_version,
            group=group,
        )
        for group, (prompt, completions) in enumerate(zip(_PROMPTS, groups, strict=True))
        for one in completions
    ]
