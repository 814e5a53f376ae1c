"""The training loop: an optional supervised phase, and then sample, grade, learn, and send the new weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from statistics import fmean

from megatron_rl import Sample
from megatron_rl.bridges import register_family
from megatron_rl.losses import SFTLoss
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.plugins import build_loss, find
from megatron_rl.trainer.rollouts import Rollouts
from megatron_rl.trainer.sampler import Sampler
from megatron_rl.trainer.signals import check_signals


def train(config: RunConfig) -> None:
    for name in config.families:
        register_family(find("families", name, {}))
    loss = build_loss(config.loss)
    data = PromptFile(config.data, with_responses=config.sft is not None or config.rollout.on_policy_fraction < 1)
    log, sampler, draws = RunLog(config), Sampler(config, data), data.draws(config.seed)
    if config.steps:
        check_signals(config, loss, has_reward=sampler.reward is not None or bool(config.rollout.function))
    log.say(str(data))

    with ExitStack() as groups:
        learner = Learner(config, loss, groups)
        actor = learner.actor
        rollouts = Rollouts(config, sampler, actor, groups, log.say) if config.steps else None
        log.start()
        if config.sft:
            for _ in range(config.sft.steps):
                actor.forward_backward(
                    [sampler.ready_made(row) for row in islice(draws, config.sft.batch_size)], SFTLoss()
                )
                log.write("sft", {**actor.optimizer_step(config.sft.lr), "data/rows": len(data.rows)})
            learner.begin_new_phase()
        for samples, sync in rollouts.batches(draws, config.steps) if rollouts else ():
            log.write("rl", {**learner.learn(samples), **sync, **_describe(samples), "data/rows": len(data.rows)})
        actor.save_hf(log.model_folder)
        if config.lora is not None:
            actor.save_adapter(log.adapter_folder)
    log.say(f"Saved the model in {log.model_folder}.")


def _describe(samples: Sequence[Sample]) -> dict[str, float]:
    sampled = [sample for sample in samples if "stopped" in sample.extra]
    columns = {
        "reward/mean": [sample.extra["reward"] for sample in sampled if "reward" in sample.extra],
        "response/mean_tokens": [len(sample.response) for sample in samples],
        "response/cut_off_fraction": [not sample.extra["stopped"] for sample in sampled],
        "response/ready_made_fraction": ["stopped" not in sample.extra for sample in samples],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
