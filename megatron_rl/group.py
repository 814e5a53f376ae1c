"""`WorkerGroup`: one worker per rank on Ray, used from the driver as if it were one worker."""

import functools
import itertools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from megatron_rl.backend.choice import backend_device
from megatron_rl.bridges.checkpoint import download_model
from megatron_rl.bridges.family import Family
from megatron_rl.bridges.layout import check_layout
from megatron_rl.bridges.registry import FAMILIES, read_family, register_family
from megatron_rl.config import WorkerConfig
from megatron_rl.dispatch.decorator import DispatchSpec, own_spec
from megatron_rl.dispatch.modes import COLLECT_MODES, DISPATCH_MODES, Call, World
from megatron_rl.errors import InputError, WorkerError
from megatron_rl.weights.engine_update import update_engine
from megatron_rl.weights.sender import WeightLoader, WeightReceiver
from megatron_rl.worker import MegatronWorker

# How long the workers' `shutdown` may take while an error, or an interrupt, waits to be raised.
_ERROR_SHUTDOWN_SECONDS, _INTERRUPT_SHUTDOWN_SECONDS = 60.0, 5.0
# These run on the driver, where there is no worker. Each has a way out.
_DRIVER_METHODS = {
    "update_weights": "Override it in a subclass of WorkerGroup, since the engine is on the driver.",
    "__enter__": "Move its work to __init__, or override it in a subclass of WorkerGroup.",
    "__exit__": "Move its work to shutdown, or override it in a subclass of WorkerGroup.",
}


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


def _prepare_rank(config: WorkerConfig, families: list[type[Family]]) -> str:
    for family in families:
        register_family(family)
    return backend_device(config).collectives


def _check_overrides(worker_cls: Any, group_cls: type) -> None:
    if not (isinstance(worker_cls, type) and issubclass(worker_cls, MegatronWorker)):
        raise InputError(f"worker_cls must be a subclass of MegatronWorker, not {worker_cls!r}.")
    for name, way_out in _DRIVER_METHODS.items():
        is_overridden = getattr(worker_cls, name) is not getattr(MegatronWorker, name)
        if is_overridden and getattr(group_cls, name) is getattr(WorkerGroup, name):
            raise InputError(f"A WorkerGroup would never call {worker_cls.__name__}.{name}. {way_out}")


def _is_interrupt(error: BaseException | None) -> bool:
    """Whether this error is a `KeyboardInterrupt`, or came up while one was handled."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interrupt(error.__context__))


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
        from megatron_rl.dispatch.actor import Recipe
        from megatron_rl.dispatch.cluster import Ranks

        _check_overrides(worker_cls, type(self))
        config = WorkerConfig.model_validate(config)
        check_layout(config.parallel, read_family(config.model.path, config.model.head, config.backend))
        download_model(config.model.path)  # or else every rank would, while it holds a GPU and the others wait
        self.config, self._worker_cls, self._timeout = config, worker_cls, timeout
        self._pending: deque[Pending] = deque()
        self._exit_error: BaseException | None = None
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
            prepare = functools.partial(_prepare_rank, theirs, list(FAMILIES.values()))
            patience = timedelta(minutes=config.parallel.timeout_minutes)
            [recipe] = ranks.share([Recipe(self._size, patience, prepare, functools.partial(worker_cls, theirs))])
            starts = [(recipe, rank, ranks.host, ranks.port, ranks.threads[rank]) for rank in range(self._size)]
            self._world: World = ranks.wait(ranks.submit("start", starts), None)[0]
            if self._world.inputs == "local":  # a method that gets its arguments whole would count each sample dp times
                raise InputError(
                    f"{worker_cls.__name__} sets inputs='local', but a WorkerGroup takes the whole batch on the driver "
                    "and shares it out. Use inputs='global' here, and 'local' under torchrun or in your own actors."
                )
            if self._world.config != theirs:  # the subclass has changed it
                self.config = self._world.config
        except BaseException:
            ranks.close()
            raise

    def __getattr__(self, name: str) -> Any:
        classes = vars(self).get("_worker_cls", object).__mro__
        versions = [vars(cls)[name] for cls in classes if name in vars(cls)]
        if not any(hasattr(version, "dispatch_spec") for version in versions):
            raise AttributeError(f"{classes[0].__name__} has no method {name!r} that @dispatch_collect decorates.")
        # An override without the decorator runs as it does under torchrun: whole, on every rank.
        whole = DispatchSpec(versions[0], DISPATCH_MODES["broadcast"], COLLECT_MODES["first"])
        spec = own_spec(versions[0]) or whole

        def submit(*args: Any, **kwargs: Any) -> Pending:
            self._check_open()
            calls = spec.split(self._world, spec.bind(args, kwargs))
            shared = zip(self._ranks.share(calls), self._world.ranks, strict=True)
            arguments = [(name, call, spec.collect.sends(info)) for call, info in shared]
            return self._submit("call", arguments, functools.partial(spec.merge, self._world, calls))

        @functools.wraps(spec.method)
        def call(*args: Any, **kwargs: Any) -> Any:
            return submit(*args, **kwargs).result()

        vars(call)["submit"] = submit
        return call

    @property
    def weight_version(self) -> int:
        """See `MegatronWorker.weight_version`."""
        return self._on_all("get", "weight_version")

    def export_weights(self, *args: Any, **options: Any) -> Generator[dict[str, Tensor], None, None]:
        """See `MegatronWorker.export_weights`. The driver gets CPU tensors, and pulls one bucket at a time."""
        key = next(self._stream_keys)
        self._on_all("open_stream", key, "export_weights", Call(args, options))
        try:
            while (bucket := self._on_all("next_bucket", key)) is not None:
                yield bucket
        except GeneratorExit:
            if not self._closed and self._ranks.failure is None:
                self._on_all("close_stream", key)
            raise

    def update_weights(
        self, engine: WeightLoader | WeightReceiver, adapter_only: bool = False, *, interrupt: bool = False
    ) -> dict[str, float]:
        """See `MegatronWorker.update_weights`. The weights for an SGLang server do not pass through the driver."""
        self.is_saving()  # a failed save is raised before the engine is touched
        return update_engine(self, engine, adapter_only, interrupt)

    def shutdown(self) -> None:
        """Wait for the submitted calls, shut the workers down, and stop what this group started. Safe to call twice.

        It also waits for a save in progress, and raises the error of a call or save that failed. It waits for neither
        once a rank is lost, or during a `KeyboardInterrupt`.
        """
        if self._closed:
            return
        try:
            self._wind_down(self._exit_error or sys.exception())
        finally:
            self._closed = True
            self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: object) -> None:
        self._exit_error = error  # an ExitStack passes on its callbacks' errors without raising them
        try:
            self.shutdown()
        except Exception as later:
            if error is None:
                raise
            error.add_note(f"While the workers were shut down: {later}")
        finally:
            self._exit_error = None

    def _wind_down(self, error: BaseException | None) -> None:
        ranks, is_interrupt = self._ranks, _is_interrupt(error)
        if not ranks.are_running or (is_interrupt and not all(call.done() for call in self._pending)):
            return
        calls = list(self._pending)
        while self._pending:  # a submitted save must not be cut short
            self._pending[0]._settle()
        hurried = _INTERRUPT_SHUTDOWN_SECONDS if is_interrupt else _ERROR_SHUTDOWN_SECONDS
        try:
            if ranks.are_running and not is_interrupt:  # nor must one in the background, which needs its time
                self._call_undecorated("_join_save", self._timeout)
            if ranks.are_running:
                self._call_undecorated("shutdown", self._timeout if error is None else hurried)
        except WorkerError:
            if not (ranks.has_died or is_interrupt):  # a rank that has gone has nothing left to free
                raise
        for call in () if is_interrupt else calls:
            call.result()

    def _call_undecorated(self, name: str, timeout: float | None) -> None:
        self._ranks.wait(self._ranks.submit("call", [(name, Call((), {}), False)] * self._size), timeout)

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
