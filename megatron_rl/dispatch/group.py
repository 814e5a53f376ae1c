"""`WorkerGroup`: one worker per rank on Ray, used from the driver as if it were one worker."""

import functools
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from megatron_rl.bridges.layout import check_layout
from megatron_rl.bridges.registry import FAMILIES, read_family
from megatron_rl.config import WorkerConfig
from megatron_rl.dispatch.decorator import Route
from megatron_rl.dispatch.modes import COLLECT_MODES, DISPATCH_MODES, Call, World
from megatron_rl.errors import WorkerError
from megatron_rl.weights.update import update_engine
from megatron_rl.worker import MegatronWorker

if TYPE_CHECKING:
    from megatron_rl.rollout import RolloutEngine


class Pending:
    """A call that is running on the workers. Calls run in the order in which they were submitted."""

    def __init__(self, group: "WorkerGroup", references: list[Any], merge: Callable[[list[Any]], Any]) -> None:
        self._group, self._references, self._merge = group, references, merge
        self._value: Any = None
        self._error: Exception | None = None

    def done(self) -> bool:
        """Whether `result` has something to return or raise."""
        return not self._references or self._group._ranks.ready(self._references)

    def result(self) -> Any:
        """Wait, and return what the blocking call would have."""
        while self._references:  # an earlier call that failed would otherwise leave this one waiting for ever
            self._group._pending[0]._settle()
        if self._error is not None:
            raise self._error
        return self._value

    def _settle(self) -> None:
        try:
            self._group._check_open()
            self._value = self._merge(self._group._ranks.wait(self._references, self._group._timeout))
        except Exception as error:
            self._error = error
        self._references = []
        self._group._pending.remove(self)


def _absolute(path: str) -> str:
    folder = Path(path).expanduser()
    return str(folder.absolute()) if folder.is_dir() else path


class WorkerGroup:
    """Has every decorated method of the worker class. `group.method.submit(...)` starts one without waiting.

    It joins the Ray cluster that the process is connected to, or the one that `RAY_ADDRESS` names. Otherwise it starts
    a private one on loopback.

    Args:
        worker_cls: A subclass of `MegatronWorker`, built on each rank from the config.
        placement_group: The user's own. Rank `i` runs in bundle `i`.
        timeout: Seconds to wait for one call before stopping the workers. None waits as long as they live.
        placement_timeout: Seconds to wait for Ray to find the resources.
    """

    def __init__(
        self,
        config: WorkerConfig,
        worker_cls: type[MegatronWorker] = MegatronWorker,
        *,
        placement_group: Any = None,
        timeout: float | None = None,
        placement_timeout: float = 120.0,
    ) -> None:
        from megatron_rl.dispatch.cluster import Ranks

        config = WorkerConfig.model_validate(config)
        check_layout(config.parallel, read_family(config.model.path, config.model.head))
        self.config, self._worker_cls, self._timeout = config, worker_cls, timeout
        self._pending: deque[Pending] = deque()
        self._stream_keys = itertools.count()
        self._size, self._closed = config.parallel.world_size, False
        self._ranks = ranks = Ranks(self._size, config.device, placement_group, placement_timeout)
        try:
            nodes, tp = [node for _, node, _ in ranks.places], config.parallel.tp
            if ranks.device == "cuda" and any(len(set(nodes[at : at + tp])) > 1 for at in range(0, self._size, tp)):
                warnings.warn(f"A group of parallel.tp={tp} spans machines, which is very slow.", stacklevel=2)
            model = config.model.model_copy(update={"path": _absolute(config.model.path)})
            lora = _absolute(config.lora) if isinstance(config.lora, str) else config.lora
            theirs = config.model_copy(update={"model": model, "lora": lora, "device": ranks.device})
            shared = ranks.share([worker_cls, theirs, list(FAMILIES.values())])
            starts = [(*shared, rank, ranks.host, ranks.port, ranks.threads[rank]) for rank in range(self._size)]
            self._world: World = ranks.wait(ranks.submit("start", starts), None)[0]
        except BaseException:
            self.shutdown()
            raise

    def __getattr__(self, name: str) -> Any:
        classes = vars(self).get("_worker_cls", object).__mro__
        versions = [vars(cls)[name] for cls in classes if name in vars(cls)]
        if not any(hasattr(version, "route") for version in versions):
            raise AttributeError(f"{classes[0].__name__} has no method {name!r} that @dispatch_collect decorates.")
        # An override without the decorator runs as it does under torchrun: whole, on every rank.
        whole = Route(versions[0], DISPATCH_MODES["broadcast"], COLLECT_MODES["first"])
        route: Route = getattr(versions[0], "route", whole)

        def submit(*args: Any, **kwargs: Any) -> Pending:
            self._check_open()
            calls = route.split(self._world, route.bind(args, kwargs))
            shared = zip(self._ranks.share(calls), self._world.ranks, strict=True)
            arguments = [(name, call, route.collect.sends(info)) for call, info in shared]
            return self._submit("call", arguments, functools.partial(route.merge, self._world, calls))

        @functools.wraps(route.method)
        def call(*args: Any, **kwargs: Any) -> Any:
            return submit(*args, **kwargs).result()

        vars(call)["submit"] = submit
        return call

    @property
    def weight_version(self) -> int:
        """See `MegatronWorker.weight_version`."""
        return self._on_all("get", "weight_version")

    def export_weights(self, **options: Any) -> Generator[dict[str, Tensor], None, None]:
        """See `MegatronWorker.export_weights`. The driver gets CPU tensors, and pulls one bucket at a time."""
        key = next(self._stream_keys)
        self._on_all("open_stream", key, "export_weights", Call((), options))
        try:
            while (bucket := self._on_all("next_bucket", key)) is not None:
                yield bucket
        finally:
            if not self._closed and self._ranks.failure is None:
                self._on_all("close_stream", key)

    def update_weights(self, engine: "RolloutEngine", adapter_only: bool = False) -> dict[str, float]:
        """See `MegatronWorker.update_weights`. The weights for an SGLang server do not pass through the driver."""
        return update_engine(self, engine, adapter_only)

    def shutdown(self) -> None:
        """Stop the workers, and whatever else this group started. Safe to call twice."""
        if not self._closed:
            self._closed = True
            self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        try:
            while error_type is None and self._pending:  # a submitted save must not be cut short
                self._pending[0].result()
        finally:
            self.shutdown()

    def _check_open(self) -> None:
        if self._ranks.failure is not None:
            raise WorkerError(f"The workers were stopped by an earlier failure: {self._ranks.failure}")
        if self._closed:
            raise WorkerError("The worker group has been shut down.")

    def _submit(self, action: str, arguments: Sequence[tuple[Any, ...]], merge: Callable[[list[Any]], Any]) -> Pending:
        self._check_open()
        self._pending.append(Pending(self, self._ranks.submit(action, arguments), merge))
        return self._pending[-1]

    def _on_all(self, action: str, *arguments: Any) -> Any:
        return self._submit(action, [arguments] * self._size, lambda results: results[0]).result()
