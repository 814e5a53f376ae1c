"""Show rank 0's counts, such as the weights that it has read, beside the driver's phase.

The rank is busy with a call meanwhile, so a thread of its own leaves them in Ray's key-value store.
"""

import time
import uuid
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from ray.experimental import internal_kv

from megatron_rl import progress
from megatron_rl.background import in_background

_SECONDS = 1.0


def relayed(actor: Any) -> AbstractContextManager[None]:
    key = f"megatron_rl/progress/{uuid.uuid4().hex}"
    actor.apply.remote(partial(_start, key))
    return progress.detail(partial(_read, key))


def _start(key: str) -> None:
    in_background(_publish, key)


def _publish(key: str) -> None:
    published = ""
    while True:
        time.sleep(_SECONDS)
        if (text := progress.details()) != published:
            if published := text:
                internal_kv._internal_kv_put(key, f"rank 0: {text}")
            else:
                internal_kv._internal_kv_del(key)


def _read(key: str) -> str:
    with suppress(Exception):  # Ray may be shutting down, and the call that waits for the ranks reports any fault
        return (internal_kv._internal_kv_get(key) or b"").decode()
    return ""
