"""Print a line of JSON with this interpreter's versions of those named, `sglang` and `nccl`. It needs no GPU."""

import ctypes
import json
import os
import sys


def nccl_version() -> str | None:
    """Return None if torch is built without NCCL."""
    import torch

    if not torch.distributed.is_nccl_available():
        return None
    try:
        # torch reports the release that it was compiled with. pip or LD_LIBRARY_PATH may have given it another.
        loaded = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:  # NCCL is linked into torch itself
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))
    code = ctypes.c_int()
    loaded.ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def sglang_version() -> str:
    import sglang

    return sglang.__version__


if __name__ == "__main__":
    readers = {"sglang": sglang_version, "nccl": nccl_version}
    print("\n" + json.dumps({name: read() if name in sys.argv else None for name, read in readers.items()}))
