"""Start SGLang servers on Ray, and work out their flags."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from megatron_rl.bridges.checkpoint import download_model, locate
from megatron_rl.device import resolve
from megatron_rl.dispatch.cluster import OnRanks, connected
from megatron_rl.rollout.sglang.flags import (
    can_start_empty,
    check_flags,
    check_true_on_policy_flags,
    default_flags,
    with_absolute_paths,
)
from megatron_rl.rollout.sglang.fleet import Fleet
from megatron_rl.rollout.sglang.interpreter import anchored
from megatron_rl.rollout.sglang.keepers import Keepers
from megatron_rl.rollout.sglang.launch_options import LaunchOptions
from megatron_rl.rollout.sglang.model_flags import with_model_flags, with_router_dtype
from megatron_rl.rollout.sglang.placement import beside_ranks, reserved
from megatron_rl.rollout.sglang.quantization import launch_quantization
from megatron_rl.rollout.sglang.replicas import MAX_REPLICAS, find_key

_EMPTY = {"load_format": "dummy"}
_OWN_SOURCE = {"load_format", "download_dir", "revision"}  # with these, SGLang reads other files than the trainer


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Attributes:
    released: Whether the servers will drop their first weights unused.
    is_verified: Whether an update proves that it has written every weight.
    """

    model: str
    options: LaunchOptions
    flags: Mapping[str, Any]
    beside: OnRanks | None
    python: str | os.PathLike[str] | None
    device: str
    api_key: str | None
    timeout: float
    true_on_policy: bool
    released: bool
    is_verified: bool

    @contextmanager
    def fleet(self) -> Iterator[Fleet]:
        """Yield replicas that have their places, and have yet to be started."""
        options, beside, flags = self.options, self.beside, self._flags()
        may_be_empty = self.is_verified and can_start_empty(flags)
        if not (flags.keys() & _OWN_SOURCE or (self.released and may_be_empty)):
            download_model(self.model)  # or else every replica would fetch it, against its time limit
        flags = with_router_dtype(flags, locate(self.model, ["config.json"]))
        later = flags | _EMPTY if may_be_empty else flags
        first = later if self.released else flags
        api_key = find_key("api_key", self.api_key, "SGLANG_API_KEY") or secrets.token_hex(32)
        access = {"api_key": api_key, "admin_api_key": secrets.token_hex(32), "timeout": self.timeout}
        python = anchored(self.python)
        with connected(), ExitStack() as cleanup:
            if beside:
                device, places = beside._ranks.device, beside_ranks(options.replicas, options.tp, beside._ranks.places)
            else:
                device = resolve(self.device, has_gpu=bool(ray.cluster_resources().get("GPU")))
                places = cleanup.enter_context(reserved(options.replicas, options.tp, device))
            ours = default_flags(flags, device) | {"device": device}
            ours |= {"enable_memory_saver": True} if beside and device == "cuda" else {}

            def new_life(number: int, lives: int) -> Keepers:
                # Servers with one seed would draw the same responses. NumPy takes none from 2**32 on.
                seed = (flags.get("random_seed", 0) * options.replicas + number + lives * MAX_REPLICAS**2) % 2**32
                own = (later if lives else first) | ours | {"random_seed": seed}
                return Keepers(places[number], python, own, access, options.startup_timeout)

            fleet = Fleet(options.replicas, new_life, max_relaunches=options.max_relaunches, shares_gpus=bool(beside))
            yield cleanup.enter_context(closing(fleet))

    def _flags(self) -> dict[str, Any]:
        flags = {name: with_absolute_paths(value) for name, value in check_flags(self.flags).items()}
        flags = self.options.with_sizes(flags)
        if self.true_on_policy:
            check_true_on_policy_flags(flags, self.options.tp)
            flags["true_on_policy"] = True
        folder = locate(self.model, ["config.json"])
        self.options.check_model(folder)
        quantization = launch_quantization(folder, flags, self.options.quantization)
        flags = with_model_flags(flags | {"tp_size": self.options.tp}, folder, quantization)
        flags.setdefault("incremental_streaming_output", True)  # or else each event repeats the response so far
        return flags | {"model_path": str(folder) if os.path.isdir(os.path.expanduser(self.model)) else self.model}
