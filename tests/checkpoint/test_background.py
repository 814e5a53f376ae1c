"""A save with `wait=False` writes what a blocking one would, whatever the worker does meanwhile."""

import json
import os
import re
import resource
import signal
import sys
import threading
import time
import weakref
import zlib
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_rl import InputError, MegatronWorker, WorkerGroup, ranks
from megatron_rl.checkpoint import folder as staged
from megatron_rl.checkpoint import host_copy
from megatron_rl.checkpoint.background_save import BackgroundSave
from megatron_rl.checkpoint.boxes import Box
from megatron_rl.checkpoint.host_copy import HostCopy
from megatron_rl.checkpoint.torch_dist import index_of
from megatron_rl.dispatch import dispatch_collect
from megatron_rl.losses import GRPOLoss
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

SAMPLES = make_samples()[:4]
EXACT = {"rtol": 0, "atol": 0}


def options(tiny, dp=2, **sections):
    return config(tiny("llama", num_hidden_layers=1), optimizer={"lr": 0.01}, parallel={"dp": dp}, **sections)


@contextmanager
def held(only=None):
    """Keep the writers, or that of one rank, from their first tensor until the block ends or the event is set."""
    real, go = staged.write_chunks, threading.Event()

    def write_chunks(*args):
        assert only not in (None, dist.get_rank()) or go.wait(100)
        return real(*args)

    with mock.patch.object(staged, "write_chunks", write_chunks):
        try:
            yield go
        finally:
            go.set()


@contextmanager
def held_until_awaited():
    """The writers go on only once something waits for their thread."""
    real = BackgroundSave.join
    with held() as go:

        def join(save):
            if save.is_running:
                go.set()
            real(save)

        with mock.patch.object(BackgroundSave, "join", join):
            yield


@contextmanager
def full_disk(rank):
    """The block starts a save. On return every rank's writer has ended, and the worker has not been called."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]) if dist.get_rank() == rank else limits)
    yield
    join_writer()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()


def join_writer():
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()


@contextmanager
def watching_copies():
    """Yield a function that counts the copies to the host that have not been released."""
    with ExitStack() as patches:
        copy, release = (
            patches.enter_context(mock.patch.object(HostCopy, name, autospec=True, side_effect=getattr(HostCopy, name)))
            for name in ("copy_to_host", "release")
        )
        yield lambda: copy.call_count - release.call_count


def lazily_freed():
    return int(re.search(r"LazyFree: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) << 10


def test_a_copys_memory_is_the_kernels_between_saves_and_is_reused_while_it_is_large_enough():
    host, size, before, places = HostCopy(), 32 << 20, lazily_freed(), []
    for value, count in enumerate((1, 1, 2), 1):
        chunks = [Box("key", (size,), (0,), torch.full((size,), value + at, dtype=torch.uint8)) for at in range(count)]
        copies = host.copy_to_host(chunks)
        assert all(torch.equal(copy.data, box.data) for copy, box in zip(copies, chunks, strict=True))
        places.append(copies[0].data.data_ptr())
        del copies
        host.release()
        assert lazily_freed() - before > count * size * 3 // 4
    assert places[0] == places[1]
    host.close()
    assert lazily_freed() - before < size // 4


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


class Engine:
    def load_weights(self, buckets, version):
        self.weights = {name: tensor for bucket in buckets for name, tensor in bucket.items()}


@pytest.mark.parametrize("sections", [{"model": {"dtype": "bfloat16"}}, {"backend": "fsdp"}], ids=["megatron", "fsdp"])
def test_work_during_the_write_changes_no_byte_of_the_checkpoint(tiny, tmp_path, sections):
    settings = options(tiny, **sections)

    def run():
        opened = []
        with MegatronWorker(settings) as worker:
            worker.reset_reference()
            worker.train_step(SAMPLES, GRPOLoss())
            state = {"rows": torch.arange(3)}
            sys.addaudithook(lambda event, args: event == "open" and opened.append((str(args[0]), args[2])))
            worker.save_checkpoint(tmp_path / "blocking", user_state=state)
            with held():
                worker.save_checkpoint(tmp_path / "background", user_state=state, wait=False)
                state["rows"] += 1
                worker.train_step(SAMPLES, GRPOLoss())
                worker.reset_reference()
                worker.update_weights(engine := Engine())
                worker.offload_to_cpu()
                assert (worker.is_saving(), (tmp_path / "background").exists()) == (True, False)
            worker.wait_for_checkpoint()
            assert not worker.is_saving()
            files = [flags for name, flags in opened if os.path.dirname(name).startswith(f"{tmp_path}/.")]
            assert files
            assert all(flags & os.O_WRONLY for flags in files), "A file was read back."
            worker.reload_to_gpu()
            assert worker.load_checkpoint(tmp_path / "background")["rows"].tolist() == [0, 1, 2]
            worker.train_step(SAMPLES, GRPOLoss())
            torch.testing.assert_close(weights(worker), engine.weights, **EXACT)

    on_ranks(2, run, deadline=120)
    files = contents(tmp_path / "background")
    assert files == contents(tmp_path / "blocking")
    stamps = json.loads(files.pop("manifest.json"))["files"]
    assert stamps == {name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in files.items()}


def test_a_failure_is_raised_by_all_ranks_at_the_next_call_and_training_goes_on(tiny, tmp_path):
    settings = options(tiny)

    def run():
        engine, messages = mock.Mock(Engine), []
        with MegatronWorker(settings) as worker, watching_copies() as copied:
            calls = [
                lambda: worker.train_step(SAMPLES, GRPOLoss()),
                lambda: worker.update_weights(engine),
                lambda: worker.save_checkpoint(tmp_path / "next"),
                worker.export_weights,
                worker.is_saving,
            ]
            for steps, call in enumerate(calls):
                with full_disk(rank=steps % 2):
                    worker.save_checkpoint(tmp_path / "lost", wait=False)
                assert (os.listdir(tmp_path), copied()) == ([], 0)
                with pytest.raises(InputError, match=f"rank {steps % 2}: .*lost could not.*large") as raised:
                    call()
                messages.append(str(raised.value))
                assert (worker.weight_version, engine.mock_calls, worker.is_saving()) == (steps, [], False)
                worker.train_step(SAMPLES, GRPOLoss())
            with pytest.raises(InputError, match="lost could not be written"):
                worker.wait_for_checkpoint()
            worker.wait_for_checkpoint()

            # One writer gives up on the other, which leaves their messages out of step.
            ranks.gather(None, ranks.saving_group())  # gloo connects on first use, and that wait ignores set_timeout
            ranks.saving_group().set_timeout(timedelta(seconds=0.2))
            with held(only=1):
                worker.save_checkpoint(tmp_path / "lost", wait=False)
                if dist.get_rank() == 0:
                    join_writer()
                dist.barrier()
            with pytest.raises(InputError, match="lost could not be written") as raised:
                worker.wait_for_checkpoint()
            messages.append(str(raised.value))
            worker.save_checkpoint(tmp_path / "whole", user_state=7, wait=False)
            assert (worker.load_checkpoint(tmp_path / "whole"), copied()) == (7, 0)

            with full_disk(rank=1):
                worker.save_checkpoint(tmp_path / "lost", wait=False)
            with pytest.raises(InputError, match="lost could not be written"):
                worker.shutdown()
        return messages

    first, second = on_ranks(2, run, deadline=120)
    assert first == second
    assert os.listdir(tmp_path) == ["whole"]


class Careless(MegatronWorker):
    @dispatch_collect("broadcast", "first")
    def fail(self):
        raise KeyError("a user's own")


def test_a_slow_writer_is_waited_for_and_is_no_reason_to_think_the_ranks_out_of_step(tiny, tmp_path):
    settings = options(tiny)

    def run():
        with held_until_awaited(), Careless(settings) as worker:
            worker.save_checkpoint(tmp_path / "before shutdown", wait=False)
        assert (tmp_path / "before shutdown").is_dir()
        with Careless(settings) as worker:
            with held_until_awaited():
                worker.save_checkpoint(tmp_path / "first", user_state=1, wait=False)
                assert worker.load_checkpoint(tmp_path / "first") == 1
            with held_until_awaited():
                worker.save_checkpoint(tmp_path / "second", wait=False)
                with pytest.raises(InputError, match="already exists"):
                    worker.save_checkpoint(tmp_path / "second", wait=False)

            with held(only=1):
                worker.save_checkpoint(tmp_path / "third", wait=False)
                while len(set(ranks.gather(ranks.saving_group()._get_sequence_number_for_group()))) == 1:
                    pass  # until rank 0 has written its file, and is a message ahead
                with pytest.raises(KeyError):
                    worker.fail()
                assert worker.is_saving()
            worker.wait_for_checkpoint()

    on_ranks(2, run, deadline=120)
    assert sorted(os.listdir(tmp_path)) == ["before shutdown", "first", "second", "third"]


def test_the_ranks_copy_each_value_once_and_only_if_the_node_has_room(tiny, tmp_path):
    settings = options(tiny, model={"dtype": "bfloat16"})

    def run():
        with MegatronWorker(settings) as worker:
            size = 14 * sum(tensor.numel() for tensor in weights(worker).values())
            real, written, alive = torch.save, [], []

            def save(data, *args):
                if isinstance(data, torch.Tensor):
                    alive.append(sum(earlier() is not None for earlier, _ in written))
                    written.append((weakref.ref(data), data.nbytes))
                real(data, *args)

            with mock.patch.object(host_copy, "free_memory", return_value=size - 1):
                with pytest.raises(InputError, match=r"needs .* GiB of host memory.*wait=True"):
                    worker.save_checkpoint(tmp_path / "refused", wait=False)
                with mock.patch.object(torch, "save", save), watching_copies() as copied:
                    worker.save_checkpoint(tmp_path / "blocking")
            assert (max(alive), copied()) == (0, 0)
            with (
                mock.patch.object(host_copy, "_ALIGNMENT", 1 << 50 if dist.get_rank() else 64),
                pytest.raises(InputError, match=r"rank 1: .*refused could not be written"),
            ):
                worker.save_checkpoint(tmp_path / "refused", wait=False)
            with mock.patch.object(host_copy, "free_memory", return_value=size):
                worker.save_checkpoint(tmp_path / "background", wait=False)
            return sum(size for _, size in written) / size

    shares = on_ranks(2, run, deadline=120)
    assert sum(shares) == pytest.approx(1, abs=1e-9)
    assert max(shares) < 0.55
    assert sorted(os.listdir(tmp_path)) == ["background", "blocking"]


def test_a_wait_that_is_interrupted_does_not_take_the_save_for_whole(tiny, tmp_path):
    settings = options(tiny, dp=1)

    def run():
        with MegatronWorker(settings) as worker, held():
            worker.save_checkpoint(tmp_path / "saved", wait=False)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                worker.wait_for_checkpoint()
            return worker.is_saving()

    assert on_ranks(1, run, deadline=120) == [True]
    assert os.listdir(tmp_path) == ["saved"]


class Slow(MegatronWorker):
    @dispatch_collect("broadcast", "first")
    def write_after(self, seconds, failure=None):
        def write_chunks(*args):
            time.sleep(seconds)
            if failure:
                raise failure
            return real(*args)

        real = vars(self).setdefault("real", staged.write_chunks)
        staged.write_chunks = write_chunks


@pytest.mark.slow
def test_a_group_raises_the_failure_and_finishes_a_save_that_outlasts_a_hurried_shutdown(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_rl.group._ERROR_SHUTDOWN_SECONDS", 2)

    def run():
        with WorkerGroup(options(tiny, dp=1), Slow) as group:
            group.write_after(0, OSError("No space left on device"))
            group.save_checkpoint(tmp_path / "lost", wait=False)
            with pytest.raises(InputError, match="No space left"):  # noqa: PT012
                while group.is_saving():
                    pass
            group.train_step(SAMPLES, GRPOLoss())
            with pytest.raises(InputError, match="No space left"):
                group.wait_for_checkpoint()
            group.write_after(3)
            group.save_checkpoint(tmp_path / "whole", user_state=7, wait=False)
            raise KeyError("the user's")

    with pytest.raises(KeyError):
        run()
    assert os.listdir(tmp_path) == ["whole"]
    with MegatronWorker(options(tiny, dp=1)) as worker:
        assert (worker.load_checkpoint(tmp_path / "whole"), worker.weight_version) == (7, 1)


@pytest.mark.parametrize("offset", [1, 3], ids=["overlap", "gap"])
def test_chunks_that_do_not_tile_their_tensor_get_no_index(offset):
    def halves(second):
        return [[("weights/w", (4,), (start,), (min(2, 4 - start),), torch.float32, 0, 8)] for start in (0, second)]

    assert index_of(halves(2))
    with pytest.raises(ValueError, match=r"(?i)failed to validate"):
        index_of(halves(offset))
