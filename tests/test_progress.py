"""The display, on a clock that the tests move, in a log and in a real terminal."""

import fcntl
import os
import pty
import struct
import sys
import termios
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from megatron_rl import progress
from megatron_rl.dispatch.cluster import Ranks
from megatron_rl.progress import Display, counting, detail, doing


@pytest.fixture
def by_hand(monkeypatch):
    """Every phase starts at 0, and only the test updates a display."""
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(progress, "_TICK", 3600)
    monkeypatch.setattr(progress, "_DETAILS", [])


def test_a_log_gets_ever_fewer_lines_and_none_for_a_short_phase(by_hand, capsys):
    polls = []
    with closing(Display()) as display:
        with doing("Training"):
            display._update(29)
        with doing("Generating"), counting("responses", lambda: polls.append(1) or 1000 * len(polls), 8192):
            for now in range(1000):
                display._update(now)
        display._update(5000)
    times = ["30 s", "1 min 0 s", "2 min 0 s", "4 min 0 s", "8 min 0 s", "13 min 0 s"]
    assert capsys.readouterr().err == "".join(
        f"Generating | {count},000 of 8,192 responses | {time}\n" for count, time in enumerate(times, 1)
    )


def test_the_innermost_phase_is_shown_as_text_with_the_counts_that_can_be_had(by_hand, capsys, tmp_path):
    with (
        closing(Display()) as display,
        doing("Evaluating"),
        doing("Reading \x1b[2J from https://me:secret@host"),
        counting("written", lambda: 3 << 29, 6 << 30, in_bytes=True),
        counting("read", lambda: (tmp_path / "gone").stat().st_size),
        counting("checked", lambda: 0, in_bytes=True),
    ):
        display._update(4000)
    assert capsys.readouterr().err == (
        "Reading \\x1b[2J from https://***@host | 1.5 of 6.0 GiB written | 0.0 MiB checked | 1 h 6 min\n"
    )


def test_a_terminal_gets_one_line_that_fits_and_is_erased(by_hand, monkeypatch):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 16, 0, 0))
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", "xterm")
        with closing(Display()) as display, doing("Saving"):
            for now in (0.5, 2):
                display._update(now)
            with display.aside():
                print("Saved", file=terminal, flush=True)
            with detail(lambda: "too long for it"):
                display._update(3)
        os.write(theirs, b"$")
        shown = b""
        while not shown.endswith(b"$"):
            shown += screen.read(100)
    assert shown == b"Saving | 2 s\r\r\x1b[KSaved\r\nSaving | too lo\r\r\x1b[K$"


def test_the_thread_shows_a_phase_while_the_work_blocks(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LEAST_PAUSE", 0)
    with closing(Display()), doing("Loading the model"):
        deadline = time.monotonic() + 60
        while "Loading the model | " not in capsys.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.large
def test_a_busy_ranks_count_reaches_the_driver_and_goes_again(monkeypatch, tmp_path):
    def wait_for(condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def read():
        with counting("read", lambda: 3, 4):
            wait_for((tmp_path / "seen").exists)

    monkeypatch.setattr(progress, "_DETAILS", [])
    with closing(Ranks(1, "cpu", None, 120)) as ranks, counting("responses", lambda: 7):
        ranks._actors[0].apply.remote(read)
        wait_for(lambda: progress.details() == "7 responses | rank 0: 3 of 4 read")
        (tmp_path / "seen").touch()
        wait_for(lambda: progress.details() == "7 responses")
