"""Ask SGLang's real model classes what they register, and have their own loaders take an update's tensors.

Run this with the interpreter that has SGLang, on a JSON file that lists each case's flags. A case is a forked
scheduler, which ends as soon as it has built its model on the meta device. So a model may have its real size.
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


def report(model, case):
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

    return {
        "parameters": {name: [list(one.shape), str(one.dtype)] for name, one in model.named_parameters()},
        "modules": {
            n: [type(m).__name__, type(m.quant_method).__name__, getattr(m, "prefix", None)]
            for n, m in model.named_modules()
            if isinstance(m, LinearBase | FusedMoE)
        },
    }


def run(case):
    import torch
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader
    from sglang.srt.server_args import PortArgs, prepare_server_args

    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{case['report']}.store"
    build = loader._initialize_model
    asked = []
    skip = fp8.is_layer_skipped
    fp8.is_layer_skipped = lambda prefix, *a, **k: (asked.append(prefix), skip(prefix, *a, **k))[1]

    def build_and_report(*arguments, **more):
        try:
            with torch.device("meta"):
                found = report(build(*arguments, **more), case) | {"asked": asked}
        except Exception:
            found = {"error": traceback.format_exc()}
        Path(case["report"]).write_text(json.dumps(found))
        os._exit(0)

    loader._initialize_model = build_and_report
    options = prepare_server_args(case["arguments"])
    options.resolve_once()
    run_scheduler_process(options, PortArgs.init_new(options), 0, 0, 0, None, None)


def main():
    package = types.ModuleType("megatron_rl")
    package.__path__ = [str(Path(__file__).parents[2] / "megatron_rl")]
    sys.modules["megatron_rl"] = package
    from megatron_rl.compat.sglang import on_cpu

    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # a scheduler that fails sends it to its parent
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    on_cpu._MODELS |= {model for models, _ in on_cpu._NEEDS.values() for model in models}
    flags = on_cpu.prepare([], "qwen3_next", 1, is_exact=False)
    for name in ("gemma", "latent_rope"):
        importlib.import_module(f"megatron_rl.compat.sglang.stand_ins.{name}").install()
    import sglang.srt.managers.scheduler
    import sglang.srt.models.registry  # noqa: F401

    for case in json.loads(Path(sys.argv[1]).read_text()):
        child = multiprocessing.Process(target=run, args=(case | {"arguments": [*flags, *case["arguments"]]},))
        child.start()
        child.join()


if __name__ == "__main__":
    main()
