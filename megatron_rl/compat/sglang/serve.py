"""Start SGLang's HTTP server, with its own flags. With `--device cpu` it runs on a machine that has no GPU.

Run this file with the interpreter that has SGLang. It takes the keys from $SGLANG_API_KEY and $SGLANG_ADMIN_API_KEY.
Each rank gets our plugin for weight updates. With `--true-on-policy`, it also runs the trainer's exact kernels.
"""

import argparse
import gc
import json
import os
import signal
import sys
import tempfile
import threading
import types
from contextlib import ExitStack
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any


def end_with_stdin() -> None:
    """The launcher holds the other end of the pipe, so this holds even if the launcher is killed."""
    while os.read(0, 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)  # the launcher made this process the leader of a group of its own


def outlast_sigterm() -> None:
    """A scheduler sends it to every process, and the launcher still needs the server for its last step.

    SGLang and its libraries set handlers of their own, so the signal is blocked. Threads and children inherit that.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def reach_own_package() -> None:
    """Make this file's own megatron_rl importable without its `__init__.py`, which needs the trainer's dependencies."""
    package = types.ModuleType("megatron_rl")
    package.__path__ = [str(Path(__file__).resolve().parents[2])]
    sys.modules.setdefault("megatron_rl", package)


def run_scheduler(*arguments: Any, is_exact: bool, refolds: bool) -> None:
    """A rank that is spawned finds this function by running this file again, and so needs no installed plugin."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.plugins import load_plugins

    load_plugins()  # the hooks of any installed plugin must not come on top of ours
    reach_own_package()
    from megatron_rl.compat.sglang import fp8, later_stages, rank_groups
    from megatron_rl.compat.sglang.delta import plugin as deltas
    from megatron_rl.compat.sglang.gemma_router import refold_on_load

    deltas.install()
    fp8.install()
    later_stages.install()
    rank_groups.install()
    if refolds:
        refold_on_load()
    with ExitStack() as patches:
        if is_exact:
            from megatron_rl.compat.sglang.true_on_policy.plugin import exact_kernels

            patches.enter_context(exact_kernels())
        run_scheduler_process(*arguments)


def read_options(model: str | None) -> dict[str, Any]:
    """Return the model's config.json. SGLang itself reports a model that cannot be read."""
    from transformers.utils import cached_file

    try:
        return json.loads(Path(cached_file(model or "", "config.json") or "").read_bytes())
    except (OSError, ValueError):
        return {}


def with_exact_flags(arguments: list[str]) -> list[str]:
    from sglang.srt.server_args import ServerArgs

    from megatron_rl.compat.sglang.true_on_policy.options import FIXED_FLAGS, check_exact_flags
    from megatron_rl.errors import InputError

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    given, defaults = vars(parser.parse_args(arguments)), vars(parser.parse_args(["--model-path", ""]))
    try:
        check_exact_flags({name: value for name, value in given.items() if value != defaults.get(name)})
    except InputError as error:
        raise SystemExit(str(error)) from None
    for name, value in FIXED_FLAGS.items():
        arguments = [*arguments, "--" + name.replace("_", "-") + ("" if value is True else f"={value}")]
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device")
    parser.add_argument("--model-path", "--model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--tp-size", "--tp", type=int, default=1)
    parser.add_argument("--pp-size", "--pp", type=int, default=1)
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--true-on-policy", action="store_true")
    known, arguments = parser.parse_known_args()[0], [word for word in sys.argv[1:] if word != "--true-on-policy"]
    reach_own_package()
    if known.true_on_policy:
        from megatron_rl.compat.sglang.true_on_policy.options import FIXED_ENVIRONMENT

        os.environ.update(FIXED_ENVIRONMENT)
    if launched := os.environ.pop("MEGATRON_RL_END_WITH_STDIN", None):
        outlast_sigterm()
        threading.Thread(target=end_with_stdin, daemon=True).start()
    # SGLang reads the first from no variable, and the second only in its later releases.
    # With `=`, a key may start with a dash.
    for flag, name in (("--api-key", "SGLANG_API_KEY"), ("--admin-api-key", "SGLANG_ADMIN_API_KEY")):
        arguments = [f"{flag}={os.environ[name]}", *arguments] if os.environ.get(name) else arguments
    # SGLang would find its address by opening a socket toward a public one.
    os.environ.setdefault("SGLANG_HOST_IP", known.host)
    if known.host == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if known.nnodes == 1:  # torch's TCP store listens on every interface, whatever the host
        store = f"file://{os.environ.pop('MEGATRON_RL_FOLDER', None) or tempfile.mkdtemp(prefix='sglang-')}/store"
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", store)
    gc.disable()  # what the imports make all stays
    options = read_options(known.model_path)
    if known.device == "cpu":
        from megatron_rl.compat.sglang import on_cpu

        arguments = on_cpu.prepare(
            arguments, options.get("model_type", ""), known.tp_size * known.pp_size, is_exact=known.true_on_policy
        )
    else:
        from megatron_rl.compat.sglang.fp8 import with_reloadable_kernels

        arguments = with_reloadable_kernels(arguments, options)

    from sglang.launch_server import run_server
    from sglang.srt.entrypoints import http_server
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    refolds = bool((options.get("text_config") or options).get("enable_moe_block")) and not known.true_on_policy
    scheduler = partial(run_scheduler, is_exact=known.true_on_policy, refolds=refolds)
    http_server.launch_server = partial(http_server.launch_server, run_scheduler_process_func=scheduler)
    # It is said here, since with attention DP SGLang drops what the ranks say about themselves.
    describe, ours = http_server.build_server_info, {"megatron_rl_plugin": True, "refolds_routers": refolds}
    http_server.build_server_info = lambda *state: describe(*state) | ours
    if known.device == "cpu":
        gc.freeze()  # a collection in a forked child would copy every page of it
    gc.enable()
    if launched:
        resource_tracker.ensure_running()  # this unblocks SIGTERM, and would otherwise do so when SGLang spawns a rank
        outlast_sigterm()
    try:
        run_server(prepare_server_args(with_exact_flags(arguments) if known.true_on_policy else arguments))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
