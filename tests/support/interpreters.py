"""Virtual environments for the checks of a server's interpreter. Their packages state a version, and serve nothing."""

import sysconfig
import venv
from pathlib import Path

OTHER_NCCL = (2, 7, 8)
_TORCH = """\
from types import SimpleNamespace as Module

distributed = Module(is_nccl_available=lambda: True)
cuda = Module(nccl=Module(version=lambda: {}))
"""


def site_packages(folder):
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


def make_interpreter(folder, sglang="__version__ = '1.0.1'", nccl=None):
    """Return the path of its `python`, which is a link. It has no torch unless `nccl` is given."""
    venv.create(folder, symlinks=True)
    if sglang is not None:
        (site_packages(folder) / "sglang.py").write_text(sglang)
    if nccl is not None:
        (site_packages(folder) / "torch.py").write_text(_TORCH.format(nccl))
    return str(folder / "bin" / "python")
