"""When replicas are launched again, with processes that a test starts and ends by hand."""

import threading
import time
from contextlib import ExitStack, closing

import pytest

from megatron_rl import RolloutError
from megatron_rl.background import in_background
from megatron_rl.rollout.sglang.fleet import Fleet
from megatron_rl.rollout.sglang.server import Refused, Server
from tests.support.servers import listening


class Life:
    def __init__(self, cleanup, may_serve):
        self.routes, self.is_stopped, self.ending, self.statuses, self._may_serve = [], False, None, {}, may_serve
        self.url = cleanup.enter_context(listening(self._respond))

    def _respond(self, request, body):
        self.routes.append(request.path)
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
