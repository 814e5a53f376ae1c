"""Run a function on several gloo ranks, with a deadline. The ranks fork from a server that has imported everything."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import cloudpickle
import torch.distributed as dist

from megatron_rl.ranks import loopback_interface

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "megatron_rl.backend.megatron.backend",
        "megatron_rl.backend.fsdp.backend",
        "megatron_rl.step.training",
        "tests.support.preload",
    ]
)


def _join_on_gloo(**meeting):
    dist.init_process_group("gloo", **meeting)
    return ()


def _main(payload, rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    if "SGLANG_PYTHON" not in os.environ:  # a server in a group with these ranks would not connect that way
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # most of Megatron's groups are never used
    try:
        function, join = pickle.loads(payload)
        outcome = True, function(*join(init_method=f"file://{store}", rank=rank, world_size=size))
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(outcome))
    time.sleep(3600)  # peers may still be reading from this rank; the parent ends it


def on_ranks(size, function, deadline=450, join=_join_on_gloo):
    """Return what `function()` returns on each rank. `join` makes the group, and returns any arguments for it."""
    payload, results, processes = cloudpickle.dumps((function, join)), {}, []
    with tempfile.TemporaryDirectory() as folder:
        try:
            pipes = {}
            for rank in range(size):
                ours, theirs = _CONTEXT.Pipe(duplex=False)
                processes.append(_CONTEXT.Process(target=_main, args=(payload, rank, size, f"{folder}/store", theirs)))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            end = time.monotonic() + deadline
            while pipes:
                ready = multiprocessing.connection.wait(list(pipes), max(0, end - time.monotonic()))
                assert ready, f"ranks {sorted(pipes.values())} hung"
                for pipe in ready:
                    rank = pipes.pop(pipe)
                    succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                    assert succeeded, f"rank {rank} raised:\n{results[rank]}"
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(size)]
