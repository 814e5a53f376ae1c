"""Whether an interpreter can run the SGLang servers that the trainer launches, and take its weights."""

from collections.abc import Iterator

from megatron_rl.doctor.packages import Finding
from megatron_rl.rollout.sglang.interpreter import Interpreter


def findings(found: Interpreter, device: str) -> Iterator[Finding]:
    """A server on a CPU uses neither NCCL nor ninja."""
    if fault := found.sglang_fault():
        yield Finding("sglang", "-", "FAILED", fault)
        return
    yield Finding("sglang", found.sglang or "-", "ok")
    if device != "cuda":
        yield from (Finding(name, "-", "unused", "Only a server on a GPU needs it.") for name in ("NCCL", "ninja"))
        return
    fault = found.nccl_fault()
    yield Finding("NCCL", found.nccl or "-", "FAILED" if fault else "ok", fault or "The trainer has the same.")
    if found.ninja:
        yield Finding("ninja", "-", "ok", found.ninja)
    else:
        yield Finding("ninja", "-", "FAILED", f"SGLang compiles kernels with it: {found.path} -m pip install ninja")
