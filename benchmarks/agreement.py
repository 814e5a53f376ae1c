"""Compare two whole gradients, or any other named tensors."""

import math
from collections.abc import Mapping

from torch import Tensor


def largest_error(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> tuple[float, str]:
    """Return the largest relative error of any tensor, and its name. A missing tensor or a NaN gives infinity.

    A tensor that is under a thousandth of the whole is mostly rounding, and is judged against that thousandth.
    """
    if odd := sorted(found.keys() ^ wanted.keys()) or [n for n in wanted if found[n].shape != wanted[n].shape]:
        return math.inf, odd[0]
    sizes = {name: float(tensor.double().norm()) for name, tensor in wanted.items()}
    least = 1e-3 * math.hypot(*sizes.values())
    if not 0 < least < math.inf:
        return math.inf, "the reference, which is zero or not finite"
    errors = {name: float((found[name].double() - tensor.double()).norm()) for name, tensor in wanted.items()}
    return max((math.inf if math.isnan(e) else e / max(sizes[name], least), name) for name, e in errors.items())
