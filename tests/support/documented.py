"""The losses of docs/writing-a-loss.md, run as the page has them."""

import functools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from megatron_rl import losses

_PAGE = Path(__file__).parents[2] / "docs/writing-a-loss.md"


@functools.cache
def documented(name):
    """Return the class. It is pickled by value, as one from a user's main script is."""
    [code] = [code for code in re.findall(r"```python\n(.*?)```", _PAGE.read_text(), re.S) if f"class {name}(" in code]
    scope = {"__name__": "__main__", "dataclass": dataclass, "field": field, "defaultdict": defaultdict}
    scope |= {"math": math, "torch": torch, "F": torch.nn.functional}
    exec(code, scope := scope | {export: getattr(losses, export) for export in losses.__all__})
    return scope[name]
