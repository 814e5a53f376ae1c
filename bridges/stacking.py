"""Save experts stacked, for a checkpoint that came that way.

One layer's can take gigabytes, so they travel between ranks one by one, and are stacked on the host that writes them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def stack_experts(buckets: Iterable[Mapping[str, Tensor]], experts: int) -> Iterator[Mapping[str, Tensor]]:
    """Pass the tensors on, with each layer's experts in `gate_up_proj` and `down_proj` once those are full."""
    stacks: dict[str, Tensor] = {}
    filled: Counter[str] = Counter()
    for bucket in buckets:
        ready = {}
        for name, tensor in bucket.items():
            if not (match := _EXPERT.fullmatch(name)):
                ready[name] = tensor
                continue
            block, expert, projection = match.groups()
            stack, parts = (f"{block}.down_proj", 1) if projection == "down" else (f"{block}.gate_up_proj", 2)
            if stack not in stacks:
                stacks[stack] = torch.empty(experts, parts, *tensor.shape, dtype=tensor.dtype)
            stacks[stack][int(expert), int(projection == "up")].copy_(tensor)
            filled[stack] += 1
            if filled[stack] == experts * parts:
                ready[stack] = stacks.pop(stack).flatten(1, 2)
        yield ready
    assert not stacks, f"Some experts of {next(iter(stacks))} never came."
