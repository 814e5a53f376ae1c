"""Start ranks or Ray actors that each have a pretend GPU. As a module, run the `megatron-rl` command in that way:

python -m tests.support.pretend_gpu.launch [--twins] train examples/demo.yaml device=cuda
"""

import functools
import importlib
import os
import sys
from pathlib import Path

import ray
import torch.distributed as dist

from megatron_rl.ranks import loopback_interface
from tests.support.pretend_gpu import PretendGpu
from tests.support.ranks import on_ranks

_GPUS = 2


def on_pretend_gpus(size, function, deadline=300):
    """Return what `function(gpu)` returns on each rank. The ranks' default group is a pretend NCCL one."""

    def join(**meeting):
        gpu = PretendGpu().install()
        dist.init_process_group("nccl", **meeting)
        return (gpu,)

    return on_ranks(size, function, deadline, join)


def install():
    importlib.import_module("megatron_rl.backend.megatron.backend")
    PretendGpu(twins=os.environ["PRETEND_GPU_KERNELS"] == "twins").install()


def main(arguments):
    """This process gets a pretend GPU, and so does each actor of the Ray that it starts."""
    from megatron_rl.cli import app

    os.environ["PRETEND_GPU_KERNELS"] = "twins" if arguments[0] == "--twins" else "triton"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[3]), os.environ["PYTHONPATH"]])
    os.environ.update(RAY_ADDRESS="local", GLOO_SOCKET_IFNAME=loopback_interface())
    hook = {"worker_process_setup_hook": f"{__spec__.name}.install"}
    ray.init = functools.partial(ray.init, num_gpus=_GPUS, num_cpus=_GPUS, runtime_env=hook)
    install()
    app([argument for argument in arguments if argument != "--twins"])


if __name__ == "__main__":
    main(sys.argv[1:])
