"""Write a Hugging Face folder from given buckets, with this process as the only rank."""

from contextlib import ExitStack, nullcontext

import torch.distributed as dist

from megatron_rl.ranks import environment, loopback_interface
from megatron_rl.weights.hf_folder import write_hf_folder


def write_alone(folder, buckets, **options):
    with ExitStack() as cleanup:
        if not dist.is_initialized():
            with environment(GLOO_SOCKET_IFNAME=loopback_interface()):
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            cleanup.callback(dist.destroy_process_group)
        write_hf_folder(folder, lambda: nullcontext(buckets), **options)
