"""A job that is killed while it saves, again and again, ends up where an undisturbed one does, bit for bit.

Each life resumes from the latest folder that it finds, takes a step, and gets SIGKILL at a seeded moment of its save.
A moment is a count of the function calls that a phase has made, so a loaded machine does not move it. Run with `-s` to
see what each kill left on the disk.
"""

import hashlib
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist

from megatron_rl import MegatronWorker
from megatron_rl.losses import GRPOLoss
from megatron_rl.ranks import gather
from tests.support.models import make_samples
from tests.support.ranks import on_ranks
from tests.support.workers import config, weights

KILLS = 20
PHASES = {  # by the function whose call begins it
    "Training.snapshot": "snapshot",
    "StagedFolder.__init__": "staging",
    "HostCopy.copy_to_host": "copy",
    "StagedFolder.publish": "small files",
    "write_chunks": "tensors",
    "gather_on_first_rank": "gather",
    "index_of": "index",
}
LAST_PHASES = ["manifest", "rename", "renamed"]
STATES = ["nothing", "an empty folder", "small files", "tensors", "the index", "the manifest", "the checkpoint"]


@contextmanager
def tracing(on_call):
    """Call `on_call(phase)` at each call and return that a save makes, in any thread, and with None at its end."""
    here = threading.local()

    def trace(frame, event, function):
        name, phase = frame.f_code.co_qualname, getattr(here, "phase", None)
        if event == "call" and name in PHASES:
            phase = PHASES[name]
        elif event == "return" and name == "write_file" and phase in ("index", "manifest"):
            phase = "manifest" if phase == "index" else "rename"
        elif event == "c_return" and function is os.rename:
            phase = "renamed"
        elif event == "return" and name in ("HostCopy.copy_to_host", "StagedFolder.publish"):
            on_call(phase := None)
        here.phase = phase
        if phase:
            on_call(phase)

    threading.setprofile(trace)
    sys.setprofile(trace)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def step(worker):
    worker.train_step(make_samples(worker.weight_version)[:4], GRPOLoss())


def digest(worker):
    tensors = weights(worker)
    values = torch.cat([tensors[name].flatten().view(torch.uint8) for name in sorted(tensors)])
    return f"{worker.weight_version} {hashlib.sha256(values.numpy()).hexdigest()}"


def save(worker, folder, wait):
    worker.save_checkpoint(folder / f"step-{worker.weight_version:02d}", user_state=worker.weight_version, wait=wait)


def resume(worker, folder):
    """Load the latest folder, and note the weights before and after a step, which depends on the optimizer's state."""
    latest = max(folder.glob("step-*"))
    assert worker.load_checkpoint(latest) == worker.weight_version == int(latest.name[5:])
    loaded = digest(worker)
    step(worker)
    stepped = digest(worker)
    if dist.get_rank() == 0:
        with (folder / "lives").open("a") as log:
            log.write(f"{loaded}\n{stepped}\n")


def start(options, folder):
    """Make the first checkpoint. Return the calls in each phase of a save, and the seconds that one takes."""
    calls = Counter()
    with MegatronWorker(options) as worker:
        step(worker)
        save(worker, folder, True)
        with tracing(lambda phase: calls.update([phase])):
            save(worker, folder / "counted", False)
        worker.wait_for_checkpoint()
        started = time.perf_counter()
        save(worker, folder / "timed", True)
    del calls[None]
    return calls, time.perf_counter() - started


def live(options, folder, wait, victims, arm):
    with MegatronWorker(options) as worker:
        resume(worker, folder)
        pids = gather(os.getpid())

        def kill():
            (folder / "killed").touch()
            for rank in reversed(victims):
                os.kill(pids[rank], signal.SIGKILL)

        # A rank that sees its peer die must not end the life before the kill is complete.
        with suppress(Exception):
            with arm(kill if dist.get_rank() == victims[0] else lambda: None):
                save(worker, folder, wait)
            step(worker)
        threading.Event().wait()


def at_call(phase, moment, kill):
    """If the phase is shorter this time, the kill comes at its end."""
    calls = Counter()

    def on_call(now):
        calls[now] += 1
        if calls[phase] > moment or (calls[phase] and now != phase):
            kill()

    return tracing(on_call)


@contextmanager
def at_second(seconds, kill):
    threading.Timer(seconds, kill).start()
    yield


def left_on_disk(new):
    """Tell how far rank 0 came from its files alone."""
    if not new:
        return "nothing"
    [folder] = new
    if not folder.name.startswith("."):
        return "the checkpoint"
    marks = {"manifest.json": "the manifest", ".metadata": "the index", "__0_*": "tensors", "[!_]*": "small files"}
    return next((state for pattern, state in marks.items() if any(folder.glob(pattern))), "an empty folder")


def survive(options, folder, kills):
    """Return what each kill left. Each is a description, `wait`, the ranks that die, and what sets it off."""
    states = []
    for description, wait, victims, arm in kills:
        before = set(folder.glob("*step-*"))
        with pytest.raises(EOFError):
            on_ranks(2, partial(live, options, folder, wait, victims, arm), deadline=120)
        (folder / "killed").unlink()
        after = set(folder.glob("*step-*"))
        assert {one for one in before if not one.name.startswith(".")} <= after
        states.append(left_on_disk(after - before))
        print(f"wait={wait!s:5}  ranks {victims!s:6}  {description:32}  left {states[-1]}")

    def finish():
        with MegatronWorker(options) as worker:
            resume(worker, folder)
            save(worker, folder, True)
            last = worker.weight_version
        with MegatronWorker(options) as worker:
            undisturbed = [step(worker) or digest(worker) for _ in range(last)]
            save(worker, folder / "undisturbed", True)
        return undisturbed

    undisturbed, _ = on_ranks(2, finish, deadline=120)
    lives = (folder / "lives").read_text().splitlines()
    assert len(lives) == 2 * (KILLS + 1)
    assert set(lives) == set(undisturbed)
    assert len(undisturbed) == 2 + states.count("the checkpoint")
    [wanted] = (folder / "undisturbed").iterdir()
    for file in wanted.iterdir():
        assert (folder / wanted.name / file.name).read_bytes() == file.read_bytes(), file.name
    assert not list(folder.glob(".*"))
    return states


def settings(path, **sections):
    return config(path, model={"dtype": "bfloat16"}, optimizer={"lr": 0.01}, parallel={"dp": 2}, **sections)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megatron", pytest.param("fsdp", marks=pytest.mark.large)])
def test_twenty_kills_in_all_phases_of_a_save_resume_bit_for_bit(tiny, tmp_path, backend):
    options, rng = settings(tiny("llama", num_hidden_layers=1), backend=backend), random.Random(0)
    calls = [counted for counted, _ in on_ranks(2, partial(start, options, tmp_path), deadline=120)]
    phases = [*PHASES.values(), *LAST_PHASES]
    assert list(calls[0]) == phases
    # In each phase the whole job dies once. And once a rank dies alone, and its peer goes on until it is stopped.
    chosen = [(phase, (0, 1)) for phase in phases]
    chosen += [(phase, (rng.randrange(2) * (phase in calls[1]),)) for phase in phases]
    rng.shuffle(chosen)
    kills = []
    for phase, victims in chosen:
        length, wait = calls[victims[0]][phase], rng.random() < 0.3 and phase != "copy"
        moment = int(rng.random() * length)
        kills.append((f"{phase}, call {moment} of {length}", wait, victims, partial(at_call, phase, moment)))
    assert set(survive(options, tmp_path, kills)) == set(STATES)


@pytest.mark.slow
@pytest.mark.large
def test_twenty_kills_by_the_clock_resume_bit_for_bit(tiny, tmp_path):
    """These also land inside a copy, a write or a sync, which a larger model makes long."""
    options, rng = settings(tiny("llama", hidden_size=512, intermediate_size=4096)), random.Random(0)
    (_, seconds), _ = on_ranks(2, partial(start, options, tmp_path), deadline=120)
    moments = [rng.uniform(0, 1.5 * seconds) for _ in range(KILLS)]
    kills = [(f"after {one:.3f} s", rng.random() < 0.3, (0, 1), partial(at_second, one)) for one in moments]
    assert len(set(survive(options, tmp_path, kills))) > 1
