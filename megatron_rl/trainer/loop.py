"""The training loop: an optional supervised phase, and then sample, grade, learn, and send the new weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing

from megatron_rl import InputError
from megatron_rl.bridges import register_family
from megatron_rl.losses import LossBase
from megatron_rl.trainer.batch import Batch
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.engine_checks import check_engine, check_server_interpreter
from megatron_rl.trainer.evaluation import Evaluation
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.plugins import build_loss, find
from megatron_rl.trainer.recovery import Recovery
from megatron_rl.trainer.rollouts import Rollouts
from megatron_rl.trainer.sampler import Sampler
from megatron_rl.trainer.signals import check_signals, compares_within_groups


def train(config: RunConfig) -> None:
    for name in config.families:
        register_family(find("families", name, {}))
    loss = build_loss(config.loss)
    data = PromptFile(
        config.data,
        with_responses=config.sft is not None or config.rollout.on_policy_fraction < 1,
        reward=config.reward.name if config.steps or config.reward.name != "auto" else "none",
    )
    check_engine(config)
    check_server_interpreter(config)
    with closing(RunLog(config)) as log:
        log.say(str(data))
        recovery = Recovery(config, data, log)
        recovery.run(lambda: _run(config, loss, data, log, recovery))


def _run(config: RunConfig, loss: LossBase, data: PromptFile, log: RunLog, recovery: Recovery) -> None:
    """Build the workers and the engine, and go from the latest checkpoint to the end."""
    with ExitStack() as cleanup:
        sampler = Sampler(config, data, cleanup)
        if config.steps:
            check_signals(config, loss, has_reward=sampler.has_reward)
        evaluation = Evaluation(config, data, cleanup, log.say) if config.eval else None
        learner = Learner(config, loss, cleanup)
        rollouts = Rollouts(config, sampler, learner.actor, cleanup, log.say) if config.steps or evaluation else None
        done = recovery.begin(learner, rollouts or sampler, cleanup)

        if evaluation and rollouts and not done:
            log.write("eval", evaluation.run(rollouts), advance=False)
        for step, (batch, metrics) in enumerate(_steps(config, done, sampler, rollouts, learner), done + 1):
            metrics |= {"data/rows": len(data.rows), "data/dropped": sum(data.dropped.values())}
            fault = _gap_fault(config, metrics)
            hurried = recovery.stopping and step < config.total_steps
            if evaluation and rollouts and evaluation.is_due(step) and not (fault or hurried):
                metrics |= evaluation.run(rollouts)
            log.write("rl" if batch else "sft", metrics)
            if batch:
                _report(batch, log, needs_variance=compares_within_groups(config, loss))
            if fault:
                raise fault
            if recovery.after(step, metrics):
                log.say("Stopped on SIGTERM. The same command goes on from here.")
                return

        if config.total_steps:
            learner.actor.save_hf(log.model_folder)
            if config.lora is not None:
                learner.actor.save_adapter(log.adapter_folder)
            log.say(f"Saved the model in {log.model_folder}.")


def _steps(
    config: RunConfig, done: int, sampler: Sampler, rollouts: Rollouts | None, learner: Learner
) -> Iterator[tuple[Batch | None, dict[str, float]]]:
    """Take each step after the first `done`, and yield its rollout, if it has one, and its metrics."""
    if config.sft and done <= config.sft.steps:
        for _ in range(done, config.sft.steps):
            samples = [sampler.ready_made(row) for row in sampler.next_rows(config.sft.batch_size)]
            yield None, learner.imitate(samples, config.sft.lr)
        learner.begin_new_phase()
    for batch, sync in rollouts.batches(min(config.steps, config.total_steps - done)) if rollouts else ():
        yield batch, learner.learn(batch.samples) | sync | batch.metrics


def _report(batch: Batch, log: RunLog, *, needs_variance: bool) -> None:
    log.write_samples(batch.graded)
    for warning in batch.warnings:
        log.say(f"Warning: {warning}")
    if needs_variance and batch.is_uniform():
        log.say("Warning: no group has any reward variance, so the rewards taught nothing. See samples.jsonl.")


def _gap_fault(config: RunConfig, metrics: Mapping[str, float]) -> InputError | None:
    """A stale rollout's gap includes what the policy has learned since, so it says nothing about the sampler."""
    limit, gap = config.rollout.max_logprob_gap, metrics.get("logprob_gap/mean")
    if limit is None or gap is None or gap <= limit or metrics.get("rollout/staleness"):
        return None
    return InputError(
        f"The sampler's log-probs are {gap:.3g} from the trainer's on average, over rollout.max_logprob_gap={limit:g}. "
        "This step's update was not saved. Check that both run the same model in the same precision, and for a MoE "
        "set rollout.replay_routes."
    )
