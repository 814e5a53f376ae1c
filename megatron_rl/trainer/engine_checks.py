"""Refuse a rollout engine that could not serve a run, before any weights are read."""

from megatron_rl.rollout.sglang.config import SGLangConfig
from megatron_rl.trainer.config import RunConfig


def check_engine(config: RunConfig, timeout: float | None = None) -> None:
    """Running servers are asked, which raises `RolloutError` if one does not answer.

    Args:
        timeout: For their replies, in place of the config's.
    """
    served = config.rollout.sglang or SGLangConfig()  # the embedded engine refuses the same checkpoints
    served.check_servers(config.model.path, routes=config.rollout.replay_routes is True, timeout=timeout)


def check_server_interpreter(config: RunConfig) -> None:
    """The servers are launched only once the model has loaded, which is late to learn that they cannot work."""
    if config.rollout.sglang:
        config.rollout.sglang.check_interpreter(config.device)
