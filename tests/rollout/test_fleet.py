"""When replicas are launched again, with processes that a test starts and ends by hand."""

import os
import threading
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import psutil
import pytest

from megatron_rl import RolloutError
from megatron_rl.background import in_background
from megatron_rl.rollout.sglang.fleet import Fleet
from megatron_rl.rollout.sglang.process import ServerProcess
from megatron_rl.rollout.sglang.replicas import Replicas, RequestOptions
from megatron_rl.rollout.sglang.server import Refused, Server
from tests.support.servers import listening


class Life:
    def __init__(self, cleanup, may_serve):
        self.routes, self.is_stopped, self.ending, self.statuses, self._may_serve = [], False, None, {}, may_serve
        self.replies = {}
        self.url = cleanup.enter_context(listening(self._respond))

    def _respond(self, request, body):
        self.routes.append(request.path)
        if reply := self.replies.get(request.path):
            return reply(body)
        return (status := self.statuses.get(request.path, 200)) and (status, "{}")

    def serve(self):
        self._may_serve()
        return Server(url=self.url, timeout=60)

    def fault(self):
        return self.ending

    def stop(self, *, keep_logs):
        self.is_stopped = True
        return bool


@pytest.fixture
def start(monkeypatch):
    """Return a fleet, and its lives by their replica's number and their own. `later` runs in each relaunch."""
    monkeypatch.setattr("megatron_rl.rollout.sglang.fleet._WATCH_SECONDS", 0.01)
    with ExitStack() as servers, ExitStack() as fleets:

        def start(count, later=bool, max_relaunches=2, shares_gpus=False):
            def new_life(number, before):
                return lives.setdefault((number, before), Life(servers, later if before else bool))

            lives, fleet = {}, Fleet(count, new_life, max_relaunches=max_relaunches, shares_gpus=shares_gpus)
            fleets.enter_context(closing(fleet)).start()
            return fleet, lives

        yield start


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_start_that_keeps_failing_is_tried_a_bounded_number_of_times_and_its_fault_is_told(start):
    def fail():
        raise RolloutError("No memory.")

    fleet, lives = start(1, fail)
    lives[0, 0].ending = "It crashed."
    wait_until(lambda: fleet.lost)
    with pytest.raises(RolloutError, match=r"max_relaunches=2 allows no further launch.*No memory"):
        fleet.await_one(60)
    assert (list(lives), fleet.relaunches) == ([(0, 0), (0, 1), (0, 2)], 2)
    assert all(life.is_stopped for life in lives.values())


def test_on_shared_gpus_a_start_waits_for_its_turn_and_the_turn_lasts_until_its_memory_is_released(start):
    ready = threading.Event()
    fleet, lives = start(2, lambda: ready.wait(60), shares_gpus=True)
    lives[1, 0].ending = "It crashed."
    wait_until(lambda: fleet.lost)
    fleet.await_starts()
    time.sleep(0.1)  # ten rounds of its thread, in which nothing may happen
    assert fleet.relaunches == 0

    fleet.allow_starts()
    turn = in_background(lambda: (fleet.await_starts(), list(lives[1, 1].routes))[1])
    wait_until(lambda: fleet.relaunches)
    assert list(fleet.servers) == [0]
    ready.set()
    assert turn.result(60) == ["/release_memory_occupation"]
    assert fleet.servers[1].url == lives[1, 1].url


def test_a_silent_replica_is_ended_but_the_refusal_of_a_living_one_is_raised(start):
    fleet, lives = start(3, max_relaunches=0)
    servers = list(fleet.servers.values())
    lives[0, 0].statuses = {"/work": None}
    lives[1, 0].statuses = {"/work": 500, "/server_info": 500}
    assert fleet.survivors(servers, lambda server: server.call("/work")) == [lives[2, 0].url]
    assert [life.is_stopped for life in lives.values()] == [True, True, False]
    lives[2, 0].statuses = {"/work": 400}
    with pytest.raises(Refused, match="/work with 400"):
        fleet.survivors(servers, lambda server: server.call("/work"))
    assert list(fleet.servers) == [2]


@pytest.fixture
def over():
    """An event for which a mute server's threads wait."""
    yield (event := threading.Event())
    event.set()


def requests_to(fleet, timeout):
    servers = [Server(url=server.url, timeout=timeout) for server in fleet.servers.values()]
    replicas = Replicas(servers, RequestOptions(retries=0))
    replicas.fleet = fleet
    return closing(replicas)


def test_requests_leave_a_lost_machine_that_closes_no_connection(start, over, monkeypatch):
    monkeypatch.setattr("megatron_rl.rollout.sglang.link._LOST_SECONDS", 0.01)
    fleet, lives = start(2, max_relaunches=0)
    lives[0, 0].replies["/generate"] = lambda body: over.wait(120) and None
    lives[1, 0].replies["/generate"] = lambda body: (200, "7")
    with requests_to(fleet, timeout=1200) as replicas:
        asked = replicas.submit([lambda link: link.generate({})])
        wait_until(lambda: "/generate" in lives[0, 0].routes)
        lives[0, 0].ending = "Ray has lost its node."
        assert asked.result(60) == [7]


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_timeout_ends_a_replica_only_if_it_has_answered_no_other_request_lately(start, over, monkeypatch, is_busy):
    clock = SimpleNamespace(monotonic=time.monotonic)
    monkeypatch.setattr("megatron_rl.rollout.sglang.link.time", clock)
    monkeypatch.setattr("megatron_rl.rollout.sglang.link._LOST_SECONDS", 0.01)
    fleet, lives = start(1, max_relaunches=0)
    life = lives[0, 0]
    life.replies["/generate"] = lambda body: (200, "7") if body["is_short"] else over.wait(120) and None
    life.statuses["/v1/loads?include=core"] = None
    with requests_to(fleet, timeout=1200) as replicas:
        queued = replicas.submit([lambda link: link.generate({"is_short": False})])
        wait_until(lambda: "/generate" in life.routes)
        clock.monotonic = lambda: time.monotonic() + 700
        if is_busy:
            assert replicas.ask_all([lambda link: link.generate({"is_short": True})]) == [7]
        clock.monotonic = lambda: time.monotonic() + 1200
        with pytest.raises(RolloutError, match="did not answer /generate" if is_busy else "Every replica"):
            queued.result(60)
    assert life.is_stopped != is_busy


def test_closing_a_server_that_is_still_starting_waits_for_its_ranks(tmp_path, monkeypatch):
    def kill_slowly(group, number):
        """A rank takes seconds to give its GPU back."""
        os.kill(group, number)
        threading.Timer(0.3, rank.kill).start()

    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nsleep 120 &\nwait\n")
    python.chmod(0o755)
    server = ServerProcess(str(python), {}, {})
    wait_until(children := psutil.Process(server.process.pid).children)
    [rank] = children()
    monkeypatch.setattr(os, "killpg", kill_slowly)
    server.close()
    with suppress(psutil.NoSuchProcess):
        assert rank.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
