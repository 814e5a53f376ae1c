"""The math reward, and what becomes of a reward that fails."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from megatron_rl import InputError
from megatron_rl.trainer import Attempt, Turn
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.reward_script import checked
from megatron_rl.trainer.rewards import RewardConfig, last_number

pytestmark = pytest.mark.timeout(90)
USERS_REWARDS = """\
import os, pathlib, subprocess, sys, time

def run(attempt):
    return eval(attempt.text)

def run_a_program():
    script = "test -e started || { touch started; exec sleep 80; }"
    return subprocess.run(["sh", "-c", script]).returncode

def hang():
    child = subprocess.Popen(["sleep", "80"])
    pathlib.Path("pids.new").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
    os.rename("pids.new", "pids")
    return sum(range(10**10))  # holds the interpreter's lock and takes no signal

def meet_another_process():
    pathlib.Path(f"{os.getpid()}.here").touch()
    while len(list(pathlib.Path().glob("*.here"))) < 2:
        time.sleep(0.01)
    return os.getpid()
"""
JUDGES = """\
import asyncio, inspect, os, sys, time
from users_rewards import hang, run_a_program

company, inside = asyncio.Barrier(4), []

async def run(attempt):
    result = eval(attempt.text)
    return await result if inspect.isawaitable(result) else result

class Judge:
    async def __call__(self, attempt):
        return await run(attempt)

judge, unawaited = Judge(), lambda attempt: run(attempt)

async def meet():
    inside.append(None)
    await company.wait()
    await asyncio.sleep(0.01)
    count = len(inside)
    inside.pop()
    return count

async def after(seconds, then):
    await asyncio.sleep(seconds)
    return then() or 1

async def stubborn():
    while True:
        try:
            await asyncio.sleep(80)
        except asyncio.CancelledError:
            pass
"""


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    (tmp_path / "users_rewards.py").write_text(USERS_REWARDS)
    (tmp_path / "judges.py").write_text(JUDGES)
    monkeypatch.delitem(sys.modules, "judges", raising=False)
    (tmp_path / "leaves.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(scope="module")
def math():
    with Grader(RewardConfig(name="math"), has_labels=True) as grader:
        yield grader


def users_grader(name="users_rewards:run", **options):
    options = {"timeout": 30} | options
    return Grader(RewardConfig(name=name, **options), has_labels=False)


def attempts(*texts, label=None, stopped=True):
    return [Attempt(text=text, stopped=stopped, label=label, row={"weight": 3}) for text in texts]


def outcomes(grader, attempts):
    return [outcome for _, outcome in sorted(grader.grade(attempts))]


def rewards(grader, attempts):
    """A failure is given as its kind."""
    return [one[0] if isinstance(one, tuple) else one["reward"] for one in outcomes(grader, attempts)]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def hung_reward_is_gone():
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(gone(int(pid)) for pid in Path("pids").read_text().split())


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (18, ["#### 18.", "#### $18", "####18", r"\boxed{18}", "#### 18" + " or 7 less" * 40], ["-18", "180", ""]),
        ("9 + 9\n#### 18", ["#### 1. Add\nIt is 18", "#### 3 eggs\n\\boxed{18}", "#### **18**"], ["9", "#### -18"]),
        ("18", [r"<think>\boxed{3}</think>It is 18", "Answer: 18.00"], [r"\boxed{17} or \boxed{18}"]),
        ("2,125", ["2125", "#### 2,125"], ["125", "#### 2"]),
        ("025", ["25"], ["250"]),
        (0, ["0"], ["nothing"]),
        (0.5, ["#### 1/2", r"$\frac{1}{2}$"], ["#### 1"]),
        (r"\sqrt{8}", [r"#### 2\sqrt{2}"], ["8"]),
        (r"336^\circ", [r"\boxed{336}"], ["33"]),
        (r"From $1+2$, it is $\boxed{(x+1)^2}$.", [r"\boxed{x^2+2x+1}"], ["3"]),
        ([2, 3], ["2", "3"], ["4"]),
    ],
)
def test_math_takes_right_answers_in_any_spelling(math, label, right, wrong):
    assert rewards(math, attempts(*right, *wrong, label=label)) == [1] * len(right) + [0] * len(wrong)
    assert rewards(math, attempts(right[0], label=label, stopped=False)) == [0]


def test_a_label_that_math_cannot_read_is_no_wrong_answer(math):
    [(kind, message)] = outcomes(math, attempts("3", label=" "))
    assert (kind, "finds no answer in the label" in message) == ("error", True)


def test_failures_are_told_apart_from_wrong_answers_on_any_thread():
    texts = ["1", "1 / 0", "hang()", "float('nan')", "'1'", "None", "os._exit(7)", "0", "attempt.row['weight']"]
    with users_grader(timeout=2) as grader, ThreadPoolExecutor(1) as thread:
        found = thread.submit(rewards, grader, attempts(*texts)).result(timeout=30)
        assert eventually(hung_reward_is_gone)
        [(_, raised), (_, ended)] = outcomes(grader, attempts("1 / 0", "os._exit(7)"))
    assert found == [1, "error", "timeout", *["not_a_number"] * 3, "error", 0, 3]
    assert re.search(r"ZeroDivisionError.*users_rewards\.py, line 4", raised)
    assert ended == "ended its process, with status 7."


def test_several_threads_share_several_processes_that_load_no_torch():
    with users_grader(workers=2) as grader, ThreadPoolExecutor(3) as threads:
        batches = [range(start, start + 50) for start in (0, 100, 200)]
        grades = threads.map(rewards, [grader] * 3, [attempts(*map(str, batch)) for batch in batches])
        assert list(grades) == list(map(list, batches))
        assert rewards(grader, attempts("'torch' in sys.modules")) == [0]
        pids = set(rewards(grader, attempts(*["meet_another_process()"] * 20)))
    assert len(pids) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_no_attempt_waits_behind_a_slow_one_while_another_process_is_free():
    with users_grader(workers=2, timeout=80) as grader:
        grader.submit(*attempts("hang()"))
        assert eventually(Path("pids").exists)
        assert [one.result(timeout=20) for one in list(map(grader.submit, attempts(*"1111")))] == [{"reward": 1}] * 4


def test_a_users_reward_can_call_a_shipped_one():
    Path("wraps.py").write_text("from megatron_rl.trainer.rewards import math\nhalf = lambda one: math(one) / 2")
    with users_grader("wraps:half") as grader:
        assert rewards(grader, attempts("Answer: 1 + x", "Answer: x", label="x + 1")) == [0.5, 0]


def test_a_hung_reward_dies_with_a_killed_driver():
    script = (
        "from megatron_rl.trainer.grader import *\n"
        "grader = Grader(RewardConfig(name='users_rewards:run', timeout=30), has_labels=False)\n"
        "list(grader.grade([Attempt(text='hang()', stopped=True, label=None, row={})]))"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        try:
            while driver.poll() is None and not Path("pids").exists():
                time.sleep(0.05)
            assert not hung_reward_is_gone()
        finally:
            driver.kill()
    assert eventually(hung_reward_is_gone)


def test_with_no_timeout_the_reward_runs_in_the_driver():
    with users_grader(timeout=None) as grader:
        assert rewards(grader, attempts("os.getpid()", "1 / 0")) == [os.getpid(), "error"]


def test_by_default_a_users_reward_has_a_deadline_and_any_failure_stops_the_run():
    with Grader(RewardConfig(name="users_rewards:run"), has_labels=False) as grader:
        assert rewards(grader, attempts("os.getpid()")) != [os.getpid()]
    assert RewardConfig(name="a:b").tolerance == 0
    assert [RewardConfig(name=name).deadline for name in ("auto", "last_number", "math", "a:b")] == [30, 30, 30, 600]


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_reward_that_exits_has_failed_and_no_message_is_long(timeout):
    texts = ["{}['x' * 10**6]", "sys.exit()", "sys.exit(0)", "10 ** 5000", "run(attempt)", "1"]
    with users_grader(timeout=timeout) as grader:
        *failures, last = outcomes(grader, attempts(*texts))
    assert [len(message) < 900 for _, message in failures] == [True] * 5
    assert last == {"reward": 1}


def test_auto_is_math_where_there_are_labels():
    cases = [(r"\boxed{\frac{1}{2}}", 2, 0), ("It is .5", 5, 0), (r"\boxed{1{,}000}", 1000, 1), ("1" * 5000, 1, 0)]
    cases += [("0.00001", 1e-5, 1), ("0.0000002", 1e-7, 0), ("18", "$18.", 1), ("1 + 1 = 2", "so #### 2", 1)]
    with Grader(RewardConfig(), has_labels=True) as grader, Grader(RewardConfig(), has_labels=False) as unlabelled:
        assert (grader.name, unlabelled.name) == ("math", "none")
        grades = rewards(grader, [attempts(text, label=label)[0] for text, label, _ in cases])
    assert grades == [reward for _, _, reward in cases]


def test_the_last_turn_that_has_an_answer_is_graded(math):
    episodes = {("3+4", "7"): 7, ("3+", "4"): 4, (r"\boxed{3}", "7"): 7, ("It is 7", "Done."): 7, ("#### 3", "5"): 5}
    for turns, answer in episodes.items():
        right, wrong = (
            Attempt(text="\n\n".join(turns), turns=turns, stopped=True, label=label, row={}) for label in (answer, 3)
        )
        assert rewards(math, [right, wrong]) == [last_number(right), last_number(wrong)] == [1, 0]


@pytest.mark.parametrize("reward", ["users_rewards:run", "judges:run"])
def test_a_reward_gets_no_key_to_the_servers_or_the_cluster(monkeypatch, reward):
    names = ["SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "SGLANG_TEACHER_API_KEY", "RAY_AUTH_TOKEN", "JUDGE_API_KEY"]
    for name in names:
        monkeypatch.setenv(name, "made-up")
    with users_grader(reward) as grader:
        assert rewards(grader, attempts(*(f"{name!r} in os.environ" for name in names))) == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("name", ["users_rewards:run", "judges:run"])
def test_sigterm_to_every_process_changes_no_grade(name):
    def signal_all(processes):
        for process in processes:
            process.terminate()

    with users_grader(name) as grader, ThreadPoolExecutor(1) as thread:
        watcher = psutil.Process(int(rewards(grader, attempts("os.getppid()"))[0]))
        signal_all([watcher, *watcher.children()])
        grades = thread.submit(rewards, grader, attempts("1", "run_a_program()"))
        assert eventually(lambda: Path("started").exists())
        signal_all([watcher, *watcher.children(recursive=True)])
        assert grades.result(timeout=30) == [1, 0]


@pytest.mark.parametrize(("name", "timeout"), [("judges:run", 30), ("judges:judge", 30), ("judges:judge", None)])
def test_an_async_reward_grades_a_bounded_number_at_once_on_one_lasting_loop(name, timeout):
    faults = ["1 / 0", "sys.exit()", "asyncio.gather(after(0, sys.exit))"]
    with users_grader(name, timeout=timeout, concurrency=4) as grader:
        assert max(rewards(grader, attempts(*["meet()"] * 12))) == 4
        found = rewards(grader, attempts("after(0.1, int)", *faults, "None", "{'reward': 2, 'a': 1}"))
        assert found == [1, "error", "error", "error", "not_a_number", 2]
        assert max(rewards(grader, attempts(*["meet()"] * 4))) == 4
    if timeout is None:  # as after a restart, or for an evaluation set with other options
        with users_grader(name, timeout=None) as grader:
            assert max(rewards(grader, attempts(*["meet()"] * 4))) == 4


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("stubborn()", "timeout"),
        ("asyncio.to_thread(time.sleep, 80)", "timeout"),
        ("asyncio.gather(after(0.05, hang))", "timeout"),
        ("after(0.05, lambda: os._exit(7))", "error"),
        ("asyncio.to_thread(os._exit, 7)", "error"),
    ],
)
def test_an_async_reward_that_hangs_or_ends_its_process_takes_no_other_attempt_along(fault, kind):
    texts = ["after(0.1, int)"] * 3
    with users_grader("judges:run", timeout=1.5) as grader:
        [first] = rewards(grader, attempts("os.getpid()"))
        long = [Attempt(text="1", stopped=True, label="x" * 10**6, row={})] * 3  # more than the pipe holds
        assert rewards(grader, [*attempts(*texts, fault, *texts), *long]) == [1, 1, 1, kind, *[1] * 6]
        assert rewards(grader, attempts("os.getpid()"))[0] not in (first, "error")
    assert "hang" not in fault or eventually(hung_reward_is_gone)


def test_the_time_for_which_others_block_the_loop_is_not_an_attempts_own():
    with users_grader("judges:run", timeout=1.5) as grader:
        assert rewards(grader, attempts(*["after(0.01, lambda: time.sleep(0.2))"] * 12)) == [1] * 12


def test_the_manuals_rewards_run():
    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            answer = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["answer"]
            together.wait(30)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"score": int(answer)}).encode())

    manual = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8").partition("### Reward components")
    code, together = "".join(re.findall(r"```python\n(.*?)```", manual[2], re.DOTALL)), threading.Barrier(3)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server, ExitStack() as cleanup:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cleanup.callback(server.shutdown)
        Path("manual.py").write_text("Attempt = object\n" + code.replace(":8000", f":{server.server_port}"))
        with users_grader("manual:judged") as grader:
            assert [rewards(grader, attempts(*"123")) for _ in range(2)] == [[1, 2, 3]] * 2
    with users_grader("manual:careful") as grader:
        failed = Attempt(text="3", stopped=True, label=3, row={}, conversation=(Turn("observation", "KeyError"),))
        assert outcomes(grader, [failed]) == [{"reward": 0.9, "right": 1, "tool_errors": 1}]


def test_what_only_seems_async_is_refused():
    with users_grader("judges:unawaited") as grader:
        assert "itself an `async def`" in outcomes(grader, attempts("1"))[0][1]
    with pytest.raises(InputError, match=r"reward\.concurrency has no effect"):
        users_grader(concurrency=8)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (
            {"reward": True, "a": np.True_, "b": torch.tensor(2), "c": None, "d": "why"},
            {"reward": 1, "a": 1, "b": 2, "d": "why"},
        ),
        ({"reward": 0, "a": float("inf")}, {"reward": 0, "a": float("inf")}),
        ({"score": 1}, "no 'reward'. Rename 'score', which is verl's"),
        ({}, "no 'reward'"),
        ({"reward": float("nan")}, "nan under 'reward', not a number"),
        ({"reward": "1"}, "not a number"),
        ({"reward": 1, "a": [1]}, "[1] under 'a', not a number or a string"),
        ({"reward": 1, "a": 10**400}, "under 'a' that is too large"),
        ({"reward": 1, 2: 3}, "the key 2, which is no string"),
    ],
)
def test_a_dict_is_a_reward_with_components(result, expected):
    outcome = checked(result)
    assert outcome == expected if isinstance(expected, dict) else expected in outcome[1]


def test_a_reward_in_the_main_script_is_copied_to_its_process(monkeypatch):
    weight = 4
    monkeypatch.setattr(sys.modules["__main__"], "reward", lambda attempt: weight * len(attempt.text), raising=False)
    with users_grader("__main__:reward") as grader:
        assert rewards(grader, attempts("ab")) == [8]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maths", "Did you mean 'math'"),
        ("math", "needs labels"),
        ("nowhere:run", "cannot be imported: No module named 'nowhere'"),
        ("users_rewards:walk", "has no attribute 'walk'"),
        ("users_rewards:os", "is not a function"),
        ("users-rewards:run", "must be Python names"),
        ("leaves:run", r"raised: SystemExit.*leaves\.py, line 1"),
    ],
)
@pytest.mark.parametrize("timeout", [None, 30])
def test_a_reward_that_cannot_run_is_refused_at_the_start(name, message, timeout):
    with pytest.raises(InputError, match=message):
        users_grader(name, timeout=timeout)


@pytest.mark.parametrize(
    ("text", "label", "reward"),
    [
        ("12 + 10", 22, 0),
        ("What is 12 + 10?", "22", 0),
        ("12 + 10 =", 22, 0),
        (r"\boxed{(3 + 8) \times 2}", 22, 0),
        ("$30 - 8$", 22, 0),
        ("#### 11 * 2", 22, 0),
        ("44 / 2", 22, 0),
        ("$x = 12 + 10$", 22, 0),
        ("$22 = 12 + 10$", 22, 1),
        ("1.5 + 1", 2.5, 0),
        ("12 + 10 = 22", 22, 1),
        ("12 + 10 is 22.", 22, 1),
        ("$12 + 10 = 22$", 22, 1),
        ("It is -22", -22, 1),
        ("It is -5/2", -2.5, 1),
        (r"\boxed{2\frac{1}{2}}", 2.5, 1),
        (r"\boxed{2 \times 10^3}", 2000, 1),
        (r"\boxed{10 + 12}", "12 + 10", 1),
    ],
)
def test_math_does_not_reward_repeating_the_sum(math, text, label, reward):
    assert rewards(math, [Attempt(text=text, stopped=True, label=label, row={})]) == [reward]
