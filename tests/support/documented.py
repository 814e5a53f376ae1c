"""The losses of docs/writing-a-loss.md, run as the page has them."""

import functools
import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/writing-a-loss.md"


@functools.cache
def _program():
    exec("\n".join(re.findall(r"```python\n(.*?)```", _PAGE.read_text(), re.S)), scope := {"__name__": "__main__"})
    return scope


def documented(name):
    """Return the class. It is pickled by value, as one from a user's main script is."""
    return _program()[name]
