"""The save that a worker writes while it trains. There is one at most, and its failure is raised on all ranks alike.

The writing thread reads only its own copy of the snapshot, and sends only on the saving group.
"""

import threading
from pathlib import Path

from megatron_rl.checkpoint.folder import StagedFolder, saving
from megatron_rl.checkpoint.host_copy import HostCopy, check_room
from megatron_rl.checkpoint.snapshot import Snapshot
from megatron_rl.errors import InputError
from megatron_rl.ranks import gather, renew_saving_group, saving_group, together


class BackgroundSave:
    """`start`, `poll` and `wait` are collectives."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None  # until the ranks have agreed that it has ended
        self._ended = threading.Event()  # after Ctrl-C in its join, a thread that still runs says that it is dead
        self._failure: str | None = None  # not the exception, whose frames would keep the copy alive
        self._copy = HostCopy()

    @property
    def is_running(self) -> bool:
        """As of the last `poll`, and so the same on all ranks."""
        return self._thread is not None

    def start(self, snapshot: Snapshot, path: Path) -> None:
        check_room(snapshot.chunks, path)
        folder = StagedFolder(path)
        try:
            with together(), saving(path):
                snapshot = snapshot._replace(chunks=self._copy.copy_to_host(snapshot.chunks))
        except BaseException:
            self._copy.release()
            folder.discard()
            raise
        self._ended.clear()
        # Not a daemon: a program that ends without a shutdown still gets its checkpoint.
        thread = threading.Thread(target=self._write, args=(snapshot, folder), name="checkpoint", daemon=False)
        thread.start()
        self._thread = thread

    def _write(self, snapshot: Snapshot, folder: StagedFolder) -> None:
        try:
            try:
                folder.publish(snapshot.files, snapshot.chunks, saving_group())
            finally:
                snapshot.chunks.clear()
                self._copy.release()
        except InputError as error:
            self._failure = str(error)
        except BaseException as error:
            self._failure = f"The checkpoint {folder.path} could not be written: {error!r}"
        finally:
            self._ended.set()

    def poll(self) -> None:
        """Raise the failure of a save that has ended since the last poll."""
        if self._thread is None:
            return
        ends = gather((self._ended.is_set(), self._failure))
        if all(has_ended for has_ended, _ in ends):
            self._thread = None
            self._failure = next((failure for _, failure in ends if failure), None)
            if self._failure:
                renew_saving_group()  # after a timeout, its ranks stand at different messages
                raise _error(self._failure)

    def wait(self) -> None:
        """Raise the last save's failure even if `poll` has, so that the caller does not take it for whole."""
        self.join()
        try:
            self.poll()
            if self._failure:
                raise _error(self._failure)
        except InputError:
            self._failure = None
            raise

    def make_way(self) -> None:
        """Wait before another save, which takes this one's place."""
        self.join()
        self.poll()
        self._failure = None

    def join(self) -> None:
        if self._thread is not None:
            self._ended.wait()
            self._thread.join()

    def close(self) -> None:
        """Wait, and raise a failure that no call has raised. The ranks may be out of step, so this is no collective."""
        self.join()
        self._copy.close()
        thread, self._thread = self._thread, None
        if thread is not None and self._failure:
            raise _error(self._failure)


def _error(failure: str) -> InputError:
    return InputError(f"{failure}. That was an earlier save with wait=False, and the worker is unharmed.")
