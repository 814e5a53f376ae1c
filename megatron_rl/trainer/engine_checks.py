"""Refuse a rollout engine that could not serve a run, before any weights are read."""

from megatron_rl import InputError
from megatron_rl.bridges.checkpoint import locate
from megatron_rl.rollout.sglang.checks import check_server
from megatron_rl.rollout.sglang.flags import check_records_routes
from megatron_rl.rollout.sglang.quantization import quantized_by_checkpoint, quantized_by_flag, with_quantization
from megatron_rl.rollout.sglang.replicas import connect
from megatron_rl.trainer.config import RunConfig


def check_engine(config: RunConfig, timeout: float | None = None) -> None:
    """Running servers are asked, which raises `RolloutError` if one does not answer.

    Args:
        timeout: For their replies, in place of the config's.
    """
    served = config.rollout.sglang
    if served and served.urls:
        for server in connect(served.urls, None, None, timeout or served.timeout):
            check_server(with_quantization(server))
            if config.rollout.replay_routes is True:
                check_records_routes(server.facts, server.url)
        return
    flags = served.flags if served else {}
    if flag := quantized_by_flag(flags):
        raise InputError(f"rollout.sglang.flags has {flag}, but a quantized server takes no weights. Remove that flag.")
    if how := quantized_by_checkpoint(locate(config.model.path, ["config.json"]), flags):
        raise InputError(
            f"The sampler would load model.path quantized ({how}), and could then take no weights. Train from a bf16 "
            "copy, which save_hf writes, or serve one yourself and name the servers in rollout.sglang.urls."
        )


def check_server_interpreter(config: RunConfig) -> None:
    """The servers are launched only once the model has loaded, which is late to learn that they cannot work."""
    served = config.rollout.sglang
    if served is None or served.urls:
        return
    from megatron_rl.rollout.sglang.preflight import check_interpreter  # it loads Ray

    by_group = served.transport == "process_group" or (served.transport == "auto" and not served.colocate)
    check_interpreter(served.python, config.device, broadcasts=by_group and not served.adapter_only)
