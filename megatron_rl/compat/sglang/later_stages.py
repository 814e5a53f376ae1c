"""Bring the checksums of a server's later pipeline stages to its first, which is the only one that answers.

A stage gets a request only after the stage before it has answered that request. So the later stages leave their
checksums in torch's store, and a second request to /weights_checker collects them.
"""

from typing import Any

LATER_STAGES = "megatron_rl.later_stages"  # asks for their part of the last `checksum`


def install() -> None:
    import torch.distributed as dist
    from msgspec import msgpack
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Manager
    from sglang.srt.runtime_context import get_parallel

    check, store = Manager.check_weights, dist.distributed_c10d._get_default_store
    asked = 0  # how often for checksums, which all stages count alike

    def key(stage: int) -> str:
        return f"{LATER_STAGES}/{asked}/{stage}/{get_parallel().tp_rank}"

    def collect() -> Any:
        stages = range(1, get_parallel().pp_size) if asked and not get_parallel().pp_rank else ()
        replies = [msgpack.decode(store().get(key(stage)), type=CheckWeightsReqOutput) for stage in stages]
        if failures := [reply for reply in replies if not reply.success]:
            return failures[0]
        ranks = [rank for reply in replies for rank in reply.payload]
        return CheckWeightsReqOutput(success=True, message="Success.", payload=ranks)

    def check_weights(manager: Any, request: Any) -> Any:
        nonlocal asked
        if request.action == LATER_STAGES:
            return collect()
        reply = check(manager, request)
        if request.action == "checksum":
            asked += 1
            if stage := get_parallel().pp_rank:
                store().set(key(stage), msgpack.encode(reply))
        return reply

    Manager.check_weights = check_weights
