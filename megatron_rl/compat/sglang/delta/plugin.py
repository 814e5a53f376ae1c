"""Three more actions for SGLang's /weights_checker. Until the first `WATCH`, the models load as they always do."""

import json
import logging
from typing import Any

from megatron_rl.compat.sglang.delta.receiver import Receiver, whole_checksums

WATCH = "megatron_rl.watch"  # a full update follows
CHECKSUMS = "megatron_rl.checksums"  # an update has ended, and `names` holds the name of its baseline
BASELINE = "megatron_rl.baseline"  # asks for that name
_LOG = logging.getLogger(__name__)


def install() -> None:
    """Patch this rank. Each answer is the JSON in the reply's `message`."""
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Manager

    check, release = Manager.check_weights, Manager.release_memory_occupation
    receivers: list[Receiver] = []  # the target model's, and any draft model's

    def check_weights(manager: Any, request: Any) -> Any:
        if request.action not in (WATCH, CHECKSUMS, BASELINE):
            return check(manager, request)
        if request.action == WATCH and not receivers:
            for _, runner in manager._select_runners():
                receivers.append(Receiver(runner.model))
                vars(runner.model)["load_weights"] = receivers[-1]
        try:
            own: Any = [_act(receiver, request) for receiver in receivers]
        except Exception as error:  # the other ranks wait for this one
            _LOG.exception("%s failed", request.action)
            own = repr(error)
        ranks = control_request_all_gather_object(own)
        if errors := [one for one in ranks if isinstance(one, str)]:
            return CheckWeightsReqOutput(success=False, message=errors[0])
        answers = [answer for rank in ranks for answer in rank]
        reply = whole_checksums(answers) if request.action == CHECKSUMS else answers
        return CheckWeightsReqOutput(success=True, message=json.dumps(reply))

    def release_memory_occupation(manager: Any, request: Any) -> Any:
        for receiver in receivers if not request.tags or "weights" in request.tags else ():
            receiver.baseline = None
        return release(manager, request)

    Manager.check_weights, Manager.release_memory_occupation = check_weights, release_memory_occupation


def _act(receiver: Receiver, request: Any) -> Any:
    receiver.is_watching = request.action == WATCH
    if request.action != CHECKSUMS:
        return receiver.baseline
    [receiver.baseline] = request.names
    return receiver.held()
