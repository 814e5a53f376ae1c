"""What a transport is given: the options of a weight update, and the servers that it goes to."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

from pydantic import Field

from megatron_rl.config import Section

S = TypeVar("S")
T = TypeVar("T")
# The longest that a socket can wait is 2**31 ms.
Seconds = Annotated[float, Field(gt=0, le=1_000_000)]


class SyncOptions(Section):
    transport: Literal["auto", "process_group", "shared_memory", "http", "disk"] = "auto"
    """How [the weights travel](weight-updates.md) to the servers."""
    bucket_bytes: int | None = Field(default=None, gt=0, le=1 << 40)
    """The most bytes sent at a time. A larger tensor goes alone. `null` is 256 MiB on a GPU and 64 MiB on a CPU."""
    delta: bool = False
    """Send [only the elements that changed](weight-updates.md#sending-only-what-changed) since the last update."""
    folder: Path | None = None
    """For the `disk` transport, a folder that no other engine uses. In a run, `null` is `output_dir/sync`."""
    verify: Literal["all", "logprobs", "none"] = "all"
    """[The checks](weight-updates.md#checks) of a server's first weight update."""
    timeout: Seconds = 1200.0
    """Seconds that a server may [be silent](rollouts.md#generating)."""


class Endpoint(Protocol):
    """All that a transport knows of a server.

    Attributes:
        facts: The flags that it was started with, as far as they matter here.
        beside: The rank that is on its first GPU, if it was launched beside the trainer. The next are on the others.
    """

    url: str
    timeout: float
    facts: dict[str, Any]
    beside: int | None

    @property
    def ranks(self) -> int: ...

    def call(self, route: str, body: Any = None) -> Any: ...

    def briefly(self) -> Self: ...

    def begin_update(self) -> None: ...

    def end_update(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Request:
    """`model_folder` holds the config.json of the servers' model."""

    servers: Sequence[Endpoint]
    options: SyncOptions
    model_folder: Path


def each(servers: Sequence[S], action: Callable[[S], T]) -> list[T]:
    """Run `action` on all at once. An error is raised only when all have finished."""
    with ThreadPoolExecutor(max(len(servers), 1)) as pool:
        futures = [pool.submit(action, server) for server in servers]
    return [future.result() for future in futures]
