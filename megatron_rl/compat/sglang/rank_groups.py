"""Let a server's ranks receive different tensors, each in a process group with the ranks that hold the same experts.

SGLang's own route has all ranks join one group and take one broadcast. This handler of /plugin_weight_update calls the
same methods, with the arguments of the rank's own group.
"""

from typing import Any

from torch import Tensor


def _receive(context: Any, payload: dict[str, Any]) -> list[tuple[str, Tensor]]:
    group = next((group for group in payload["groups"] if context.tp_rank in group["ranks"]), None)
    if group is None:
        return []
    updater = context.runners[0][1].weight_updater  # the target's. SGLang loads a draft model with what is returned.
    if place := group.get("join"):
        offset = 1 + group["ranks"].index(context.tp_rank) - context.tp_rank  # the sender is rank 0
        joined, message = updater.init_weights_update_group(**place, rank_offset=offset)
        if not joined:
            raise RuntimeError(message)
    tensors = updater.receive_weights_from_distributed(**group["receive"])
    return [] if place else tensors  # a new group's first broadcast only connects it


def install() -> None:
    from sglang.srt.platforms import current_platform

    handlers = current_platform.get_weight_update_handlers
    current_platform.get_weight_update_handlers = lambda: handlers() | {"megatron_rl.rank_groups": _receive}
