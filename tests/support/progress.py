from contextlib import contextmanager
from unittest import mock

from megatron_rl import progress


@contextmanager
def last_lines():
    """Yield a list of what a display would show, without the time, at the end of each phase and each count."""
    lines, noted = [], progress._noted

    @contextmanager
    def showing_the_end(notes, note):
        with noted(notes, note):
            yield
            lines.extend(f"{phase.what} | {progress.details()}" for phase in progress._PHASES[-1:])

    with mock.patch.object(progress, "_noted", showing_the_end), mock.patch.object(progress, "_DETAILS", []):
        yield lines
