"""A torch profile of the calls between `start` and `stop`, on a few of the ranks. Both fail on all ranks or none."""

import gzip
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.profiler import ProfilerActivity, profile

from megatron_rl.device import Device
from megatron_rl.errors import InputError
from megatron_rl.ranks import ParallelInfo, together


class Profiler:
    def __init__(self, info: ParallelInfo, device: Device) -> None:
        self._info, self._device = info, device
        self._folder: Path | None = None  # on every rank, so that all refuse the same calls
        self._running: profile | None = None

    def start(self, folder: Path, ranks: Sequence[int] | None) -> None:
        """By default one rank of each pipeline stage records, since the others of a stage run the same operators."""
        info = self._info
        if self._folder:
            raise InputError(f"A profile for {self._folder} is being recorded. Call stop_profile first.")
        is_listed = isinstance(ranks, Sequence) and ranks and all(rank in range(info.world_size) for rank in ranks)
        if not (ranks is None or is_listed):
            raise InputError(f"ranks={ranks!r:.60} must list some of the ranks from 0 to {info.world_size - 1}.")
        records = info.dp_rank == info.tp_rank == info.cp_rank == 0 if ranks is None else info.rank in ranks
        with together(), _writing(folder):
            if records:
                if torch.autograd._profiler_enabled():
                    raise InputError("torch runs one profile at a time in a process. Stop the other one first.")
                folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        if records:
            on_gpu = [ProfilerActivity.CUDA] if self._device.place.type == "cuda" else []
            # Stacks, shapes and memory would make a trace several times as large, and the step slower.
            self._running = profile(activities=[ProfilerActivity.CPU, *on_gpu])
            self._running.start()

    def stop(self) -> None:
        if (folder := self._folder) is None:
            raise InputError("No profile is being recorded. Call start_profile first.")
        recorded = self.drop()
        with together(), _writing(folder):
            if recorded:
                _write(recorded, folder / f"rank-{self._info.rank}.json.gz")

    def drop(self) -> profile | None:
        """End any recording, and return it. This is no collective."""
        recorded, self._running, self._folder = self._running, None, None
        if recorded:
            recorded.stop()
        return recorded


def _write(recorded: profile, path: Path) -> None:
    """torch would put the gigabytes of plain JSON in /tmp, and compress them at gzip's slowest level."""
    with TemporaryDirectory(dir=path.parent, prefix=".partial-") as staging:
        plain, packed = Path(staging, path.stem), Path(staging, path.name)
        recorded.export_chrome_trace(str(plain))
        with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=3) as target:
            shutil.copyfileobj(source, target)
        packed.replace(path)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"The profile cannot be written to {folder}: {error}") from error
