"""Have SGLang build a model of real size on the meta device, as the first GPU of a server of any size.

Run this with the interpreter that has SGLang, on a JSON file that lists each case's arguments and where to report.
A case is a forked scheduler whose process groups send nothing, so that it needs no peers.
"""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import traceback
import types
from pathlib import Path


def without_peers():
    import torch.distributed as dist
    from sglang.srt.distributed import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda world_size, **_: init("fake", store=FakeStore(), rank=0, world_size=world_size)
    dist.new_group = lambda ranks, **_: new_group(ranks, backend="fake")
    start = parallel_state.GroupCoordinator.__init__
    parallel_state.GroupCoordinator.__init__ = lambda self, **options: start(
        self, **options | {"use_message_queue_broadcaster": False}
    )


def measure(model, config):
    from sglang.srt.configs.model_config import AttentionArch
    from sglang.srt.layers.radix_attention import RadixAttention

    layers = [one for one in model.modules() if isinstance(one, RadixAttention)]
    if config.attention_arch == AttentionArch.MLA:  # a second module of each layer is for prefill, and caches nothing
        cached = sum(one.qk_head_dim for one in layers if one.qk_head_dim > config.kv_lora_rank)
    else:
        cached = sum(one.tp_k_head_num * (one.qk_head_dim + one.v_head_dim) for one in layers)
    return {"bytes": sum(one.nbytes for one in model.parameters()), "cached": cached}


def run(case):
    import torch
    from sglang.srt.configs import update_config
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_loader import loader
    from sglang.srt.server_args import PortArgs, prepare_server_args

    build, initialize = loader._initialize_model, model_runner.ModelRunner.initialize

    def report(found):
        Path(case["report"]).write_text(json.dumps(found))
        os._exit(0)

    def build_and_report(config, *arguments, **more):
        with torch.device("meta"):
            report(measure(build(config, *arguments, **more), config))

    def initialize_or_report(*arguments):
        try:
            initialize(*arguments)
        except Exception:
            report({"error": traceback.format_exc()})

    loader._initialize_model, model_runner.ModelRunner.initialize = build_and_report, initialize_or_report
    for module in (update_config, model_runner):  # on a CPU, SGLang would pad the sizes that a GPU refuses
        module.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    without_peers()
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{case['report']}.store"
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(["0"] * case["tp"])
    options = prepare_server_args(case["arguments"])
    options.resolve_once()
    run_scheduler_process(options, PortArgs.init_new(options), 0, 0, 0, None, None)


def main():
    package = types.ModuleType("megatron_rl")  # without its __init__, whose imports this environment lacks
    package.__path__ = [str(Path(__file__).parents[2] / "megatron_rl")]
    sys.modules["megatron_rl"] = package
    from megatron_rl.compat.sglang import on_cpu

    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # a scheduler that fails sends it to its parent
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    on_cpu._MODELS |= {"deepseek_v2", "gpt_oss"}
    flags = on_cpu.prepare([], "qwen3_5", 1, is_exact=False)
    importlib.import_module("megatron_rl.compat.sglang.stand_ins.latent_rope").install()
    import sglang.srt.managers.scheduler
    import sglang.srt.models.registry  # noqa: F401

    for case in json.loads(Path(sys.argv[1]).read_text()):
        child = multiprocessing.Process(target=run, args=(case | {"arguments": [*flags, *case["arguments"]]},))
        child.start()
        child.join(120)
        child.kill()


if __name__ == "__main__":
    main()
