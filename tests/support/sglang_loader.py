"""Ask SGLang's real model classes what they register, and have their own loaders take an update's tensors.

Run this with the interpreter that has SGLang, on a JSON file of cases. A case is a forked scheduler, which ends as soon
as it has built its model. One without `tensors` builds it on the meta device, and so may have a real model's size.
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


def build_and_load(build, case):
    import torch
    from safetensors.torch import load_file, save_file

    with torch.device("cpu" if "tensors" in case else "meta"):
        model = build()
    held = {name: one.data for name, one in model.named_parameters()}
    if "tensors" in case:
        for one in held.values():
            one.fill_(torch.nan)
        model.load_weights(load_file(case["tensors"]).items())
        save_file({name: one.clone() for name, one in held.items()}, case["loaded"])
    return {name: [list(one.shape), str(one.dtype)] for name, one in held.items()}


def run(case, flags):
    import torch
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader
    from sglang.srt.server_args import PortArgs, prepare_server_args

    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{case['report']}.store"
    torch.cuda.get_device_capability = lambda *device: (9, 0)  # sparse attention chooses its kernels by it
    initialize = loader._initialize_model

    def report_and_end(*arguments, **more):
        try:
            found = {"parameters": build_and_load(lambda: initialize(*arguments, **more), case)}
        except Exception:
            found = {"error": traceback.format_exc()}
        Path(case["report"]).write_text(json.dumps(found))
        os._exit(0)

    loader._initialize_model = report_and_end
    options = prepare_server_args([*flags, *case["arguments"]])
    options.resolve_once()
    run_scheduler_process(options, PortArgs.init_new(options), 0, 0, 0, None, None)


def main():
    package = types.ModuleType("megatron_rl")
    package.__path__ = [str(Path(__file__).parents[2] / "megatron_rl")]
    sys.modules["megatron_rl"] = package
    from megatron_rl.compat.sglang import fp8, on_cpu

    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # a scheduler that fails sends it to its parent
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    on_cpu._MODELS |= {model for models, _ in on_cpu._NEEDS.values() for model in models}
    flags = on_cpu.prepare([], "qwen3_next", 1, is_exact=False)
    for name in ("gemma", "latent_rope"):
        importlib.import_module(f"megatron_rl.compat.sglang.stand_ins.{name}").install()
    for name in ("managers.scheduler", "models.registry"):  # once, for all the children
        importlib.import_module(f"sglang.srt.{name}")
    fp8.install()
    for case in json.loads(Path(sys.argv[1]).read_text()):
        child = multiprocessing.Process(target=run, args=(case, flags))
        child.start()
        child.join()


if __name__ == "__main__":
    main()
