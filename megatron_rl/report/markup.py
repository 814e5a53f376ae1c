"""Text and numbers for the page. Whatever comes from a run's files goes through `text`."""

import html
import math

from megatron_rl.progress import duration
from megatron_rl.terminal import printable


def text(value: object) -> str:
    return html.escape(printable(value))


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "not finite"
    if 10**digits <= abs(value) + 0.5 < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def time_span(seconds: float) -> str:
    if seconds >= 60:
        return duration(seconds)
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms" if seconds >= 1e-3 else "under 1 ms"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
