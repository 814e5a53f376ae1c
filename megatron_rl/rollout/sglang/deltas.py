"""Which servers can take a delta, and whether they took it. A server that is in any doubt gets a full update."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_rl.compat.sglang.delta.plugin import BASELINE, CHECKSUMS, WATCH
from megatron_rl.errors import InputError
from megatron_rl.rollout.sglang.server import Server

_LOG = logging.getLogger(__name__)


def check_takes_deltas(server: Server) -> None:
    if not server.facts["megatron_rl_plugin"]:
        raise InputError(
            f"{server.url} lacks the plugin that applies a delta. Start it with megatron_rl/compat/sglang/serve.py, "
            "or have the engine launch it, or set delta to false."
        )
    if server.facts["pp_size"] > 1:
        raise InputError(
            f"{server.url} has pp_size above 1, so only one of its stages could prove that it took a delta. "
            "Set delta to false."
        )
    if server.facts["enable_eplb"] or server.facts["elastic_ep_backend"]:
        raise InputError(
            f"{server.url} moves its experts as it runs (enable_eplb or elastic_ep_backend), so a delta would not "
            "find them. Set delta to false."
        )


def _ask(server: Server, action: str, names: Sequence[str] = ()) -> list[Any]:
    """Under attention DP, each group of ranks may answer for itself."""
    reply = server.call("/weights_checker", {"action": action, "names": names})
    return [json.loads(answer) for answer in reply["message"].split(" | ")]


def holds(baseline: str | None, server: Server) -> bool:
    """Whether nothing has been loaded or released since the server took these weights."""
    return baseline is not None and {name for names in _ask(server, BASELINE) for name in names} == {baseline}


def watch(server: Server) -> None:
    """Have it learn, from the full update that follows, where each tensor lies in its memory."""
    _ask(server, WATCH)


def unproven(baseline: str, checksums: Mapping[str, int], server: Server) -> set[str]:
    """Return the tensors whose checksums in the server's memory are not the trainer's. The server notes `baseline`."""
    answers = _ask(server, CHECKSUMS, [baseline])
    return {name for name, ours in checksums.items() if any(theirs.get(name) != ours for theirs in answers)}


def warn_of_failure(url: str, names: set[str]) -> None:
    _LOG.warning(
        "After a delta, %d tensors on %s differ from the trainer's: %s. It gets a full update.",
        len(names),
        url,
        sorted(names)[:4],
    )


def warn_if_useless(url: str, unreadable: set[str], sizes: Mapping[str, int]) -> None:
    if (share := sum(sizes[name] for name in unreadable) / sum(sizes.values())) > 0.5:
        _LOG.warning(
            "delta saves little on %s: %.0f%% of the bytes must always go whole, such as %s. The server repacks them, "
            "or holds them in a narrower dtype than the trainer.",
            url,
            100 * share,
            max(unreadable, key=sizes.__getitem__),
        )
