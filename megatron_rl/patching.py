"""Replace attributes of a module, a class or an object for the length of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, /, *, create: bool = False, **values: Any) -> Iterator[None]:
    """Without `create`, a name that the owner lacks is an error: the patch would silently do nothing."""
    with ExitStack() as undo:
        for name, value in values.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            elif create or hasattr(owner, name):
                undo.callback(delattr, owner, name)
            else:
                raise AttributeError(f"{owner!r} has no {name!r} to replace. This release of it is not supported.")
            setattr(owner, name, value)
        yield
