"""The training loop: an optional supervised phase, and then sample, grade, learn, and send the new weights."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from megatron_rl.bridges import register_family
from megatron_rl.losses import LossBase
from megatron_rl.progress import doing
from megatron_rl.trainer.async_stream import AsyncStream
from megatron_rl.trainer.batch import Batch
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile
from megatron_rl.trainer.episodes import RolloutFunction
from megatron_rl.trainer.evaluation import Evaluation
from megatron_rl.trainer.event_loop import EventLoop
from megatron_rl.trainer.interrupts import Interrupts
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.log import RunLog
from megatron_rl.trainer.mismatch import gap_fault
from megatron_rl.trainer.off_policy import with_correction
from megatron_rl.trainer.plugins import build_loss, find
from megatron_rl.trainer.profiling import profiling
from megatron_rl.trainer.recovery import HasRoom, Recovery
from megatron_rl.trainer.rollouts import EngineHost
from megatron_rl.trainer.sampler import Sampler
from megatron_rl.trainer.signals import (
    check_budget,
    check_signals,
    compares_within_groups,
    learns_from_pairs,
    needs_engine,
)
from megatron_rl.trainer.stream import RolloutStream, StepStream


def train(config: RunConfig, source: Path | None = None, has_room: HasRoom | None = None) -> None:
    """Args:
    source: The file that the config came from, which the run leaves as it is.
    has_room: Decides `checkpoint.background: auto`. Without it, those saves block.
    """
    for name in config.families:
        register_family(find("families", name, {}))
    loss = build_loss(config.loss)
    check_budget(config)
    if pairs := learns_from_pairs(config, loss):
        check_signals(config, loss, has_reward=False)
    data = PromptFile(
        config.data,
        with_responses=config.sft is not None or config.rollout.on_policy_fraction < 1,
        with_pairs=pairs,
        reward=config.reward.name if config.steps and not pairs else None,
    )
    quantization = None
    if needs_engine(config, loss):
        quantization = config.rollout.check_engine(config.model.path, true_on_policy=config.true_on_policy)
        if config.rollout.sglang:  # the servers are launched only once the model has loaded, which is late to fail
            config.rollout.sglang.check_interpreter(config.device)
    with ExitStack() as cleanup:
        is_async = bool(config.steps and config.rollout.max_staleness)
        events, function = cleanup.enter_context(closing(EventLoop(has_thread=is_async))), None
        if config.rollout.function:
            function = RolloutFunction(config.rollout.function, config.episode_timeout, events)
            cleanup.callback(function.close)
        log = cleanup.enter_context(closing(RunLog(config, source=source)))
        log.say(str(data))
        if is_off_policy := is_async or bool(config.steps and quantization):
            loss, correction = with_correction(loss, is_stale=is_async, quantization=quantization)
            log.say(correction)
        recovery = Recovery(config, data, log, has_room)
        recovery.run(lambda: _run(config, loss, data, events, function, log, recovery, is_off_policy))


def _run(
    config: RunConfig,
    loss: LossBase,
    data: PromptFile,
    events: EventLoop,
    function: RolloutFunction | None,
    log: RunLog,
    recovery: Recovery,
    is_off_policy: bool,
) -> bool:
    """Build the workers and the engine, go on from the latest checkpoint, and return whether the end was reached."""
    interrupts = recovery.interrupts
    with ExitStack() as cleanup:
        reported = set(data.dropped)
        sampler = Sampler(config, data, function, cleanup)
        if config.steps and not data.has_pairs:
            check_signals(config, loss, has_reward=sampler.has_reward)
        evaluation = Evaluation(config, loss, data, sampler, cleanup, log.say) if config.eval else None
        with interrupts.droppable():
            learner = Learner(config, loss, cleanup, is_off_policy=is_off_policy)
        cleanup.enter_context(recovery.guarding(learner))
        engine = None
        stream: RolloutStream | None = None
        if needs_engine(config, loss):
            with interrupts.droppable():
                host = EngineHost(config, sampler, learner.actor, cleanup, log.say, interrupts.protected)
            engine, stream = host.engine, StepStream(sampler, host)
            if events.has_thread:
                stream = cleanup.enter_context(closing(AsyncStream(config, sampler, host, events)))
        done = recovery.begin(stream or sampler)
        export = partial(recovery.export, stop_token_ids=sampler.stop_tokens(engine))
        if recovery.owes_export:
            export(done)

        if evaluation and (not done or recovery.owes_evaluation):
            with interrupts.droppable():
                metrics = evaluation.run(done, learner.actor, stream, log)
            log.write("eval", metrics, advance=False)
        for step in range(done + 1, config.total_steps + 1):
            with profiling(step, config.log, learner.actor, log) as profiled:
                batch, metrics = _step(step, config, sampler, None if data.has_pairs else stream, learner, interrupts)
            metrics |= profiled
            metrics |= {"data/rows": len(data.rows), "data/dropped": sum(data.dropped.values())} | recovery.pauses()
            try:
                precision = engine and (engine.quantization or engine.dtype)
                if batch and precision and (fault := gap_fault(config, batch.samples, metrics, precision)):
                    recovery.distrust()
                    raise fault
                recovery.reach(step)
                learner.check_finite()
                hurried = interrupts.stopping and step < config.total_steps
                if evaluation and evaluation.is_due(step) and not hurried:
                    with interrupts.droppable():
                        metrics |= evaluation.run(step, learner.actor, stream, log)
            finally:
                log.write(recovery.phase_of(step), metrics)
                if batch:
                    _report(batch, log, needs_variance=compares_within_groups(config, loss))
            if reported != (reported := set(data.dropped)):
                log.say(str(data))
            export(step)
            if recovery.after(step, metrics, evaluation.setting if evaluation else None):
                return False

        if config.total_steps:
            with interrupts.protected(), doing("Saving the model"):
                learner.actor.save_hf(log.model_folder, stop_token_ids=sampler.stop_tokens(engine))
                if config.lora is not None:
                    learner.actor.save_adapter(log.adapter_folder)
            log.say(f"Saved the model in {log.model_folder}.")
    return True


def _step(
    step: int,
    config: RunConfig,
    sampler: Sampler,
    stream: RolloutStream | None,
    learner: Learner,
    interrupts: Interrupts,
) -> tuple[Batch | None, dict[str, float]]:
    """Return the step's rollout, if it has one, and its metrics. With no `stream`, the second phase is on pairs."""
    if config.sft and step <= config.sft.steps:
        with interrupts.protected():
            return None, learner.imitate(sampler.demonstrations(config.sft.batch_size), config.sft.lr)
    if config.sft and step == config.sft.steps + 1:
        learner.begin_new_phase()
    if stream is None:
        with interrupts.protected():
            return None, learner.prefer(sampler.pairs())
    with interrupts.droppable():
        batch = stream.take(version=learner.actor.weight_version, steps_left=config.total_steps - step + 1)
    with interrupts.protected():
        return batch, learner.learn(batch.samples, batch.episodes) | batch.metrics


def _report(batch: Batch, log: RunLog, *, needs_variance: bool) -> None:
    log.write_samples(batch)
    for warning in batch.warnings:
        log.say(f"Warning: {warning}")
    if needs_variance and batch.is_uniform():
        log.say("Warning: no group has any reward variance, so the rewards taught nothing. See samples.jsonl.")
