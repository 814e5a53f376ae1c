"""The math reward, and what becomes of a reward that fails."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from megatron_rl import InputError
from megatron_rl.trainer import Attempt
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.rewards import RewardConfig, last_number

pytestmark = pytest.mark.timeout(90)
USERS_REWARDS = """\
import os, pathlib, subprocess, sys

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
"""


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    (tmp_path / "users_rewards.py").write_text(USERS_REWARDS)
    (tmp_path / "leaves.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(scope="module")
def math():
    with Grader(RewardConfig(name="math"), has_labels=True) as grader:
        yield grader


def users_grader(name="users_rewards:run", **options):
    options = {"timeout": 30, "max_failed_fraction": 0.1} | options
    return Grader(RewardConfig(name=name, **options), has_labels=False)


def attempts(*texts, label=None, stopped=True):
    return [Attempt(text=text, stopped=stopped, label=label, row={"weight": 3}) for text in texts]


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
    assert math.grade(attempts(*right, *wrong, label=label)).rewards == [1] * len(right) + [0] * len(wrong)
    assert math.grade(attempts(right[0], label=label, stopped=False)).rewards == [0]


def test_a_label_that_math_cannot_read_is_no_wrong_answer(math):
    with pytest.raises(InputError, match=r"(?s)rows, line 4: it raised.*finds no answer in the label"):
        math.grade(attempts("3", label=" "), ["rows, line 4"])


def test_failures_are_counted_apart_from_wrong_answers_on_any_thread():
    texts = ["1", "1 / 0", "hang()", "float('nan')", "'1'", "None", "os._exit(7)", "0", "attempt.row['weight']"]
    with users_grader(timeout=2, max_failed_fraction=0.9) as grader, ThreadPoolExecutor(1) as thread:
        grades = thread.submit(grader.grade, attempts(*texts)).result(timeout=30)
        assert eventually(hung_reward_is_gone)
    assert grades.rewards == [1, None, None, None, None, None, None, 0, 3]
    assert grades.metrics == {"reward/errors": 2, "reward/timeouts": 1, "reward/not_numbers": 3}
    assert all(part in grades.warning for part in ("6 of 9", "attempts[1]", "ZeroDivisionError", "users_rewards.py"))


def test_too_many_failures_stop_the_run_without_waiting_for_the_rest():
    started = time.monotonic()
    with users_grader(timeout=80) as grader:
        assert grader.grade(attempts("None", *"1" * 9)).rewards == [None] + [1] * 9
        with pytest.raises(InputError, match=r"failed on 2 of 10 .* it ended its process, with status 7"):
            grader.grade(attempts("os._exit(7)", "None", *["hang()"] * 8))
    assert time.monotonic() - started < 40


def test_several_threads_share_several_processes_that_load_no_torch():
    with users_grader(workers=2) as grader, ThreadPoolExecutor(3) as threads:
        batches = [range(start, start + 50) for start in (0, 100, 200)]
        grades = threads.map(grader.grade, [attempts(*map(str, batch)) for batch in batches])
        assert [each.rewards for each in grades] == list(map(list, batches))
        assert grader.grade(attempts("'torch' in sys.modules")).rewards == [0]
        pids = set(grader.grade(attempts(*["os.getpid()"] * 20)).rewards)
    assert len(pids) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_a_users_reward_can_call_a_shipped_one():
    Path("wraps.py").write_text("from megatron_rl.trainer.rewards import math\nhalf = lambda one: math(one) / 2")
    with users_grader("wraps:half") as grader:
        assert grader.grade(attempts("Answer: 1 + x", "Answer: x", label="x + 1")).rewards == [0.5, 0]


def test_a_hung_reward_dies_with_a_killed_driver():
    script = (
        "from megatron_rl.trainer.grader import *\n"
        "grader = Grader(RewardConfig(name='users_rewards:run', timeout=30), has_labels=False)\n"
        "grader.grade([Attempt(text='hang()', stopped=True, label=None, row={})])"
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
    with users_grader(timeout=None, max_failed_fraction=0.5) as grader:
        assert grader.grade(attempts("os.getpid()", "1 / 0")).rewards == [os.getpid(), None]


def test_by_default_a_users_reward_has_a_deadline_and_any_failure_stops_the_run():
    with Grader(RewardConfig(name="users_rewards:run"), has_labels=False) as grader:
        assert grader.grade(attempts("os.getpid()")).rewards != [os.getpid()]
        with pytest.raises(InputError, match=r"raised: ZeroDivisionError.*users_rewards\.py, line 4"):
            grader.grade(attempts(*"1" * 99, "1 / 0"))
        with pytest.raises(InputError, match="gave None, not a number"):
            grader.grade(attempts(*"1" * 99, "None"))
    assert [RewardConfig(name=name).deadline for name in ("auto", "last_number", "math", "a:b")] == [30, 30, 30, 600]


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_reward_that_exits_has_failed_and_no_message_is_long(timeout):
    texts = ["{}['x' * 10**6]", "sys.exit()", "sys.exit(0)", "10 ** 5000", "run(attempt)", "1"]
    with users_grader(timeout=timeout, max_failed_fraction=0.9) as grader:
        grades = grader.grade(attempts(*texts))
    assert grades.rewards == [None] * 5 + [1]
    assert len(grades.warning) < 1000


def test_auto_is_math_where_there_are_labels():
    cases = [(r"\boxed{\frac{1}{2}}", 2, 0), ("It is .5", 5, 0), (r"\boxed{1{,}000}", 1000, 1), ("1" * 5000, 1, 0)]
    cases += [("0.00001", 1e-5, 1), ("0.0000002", 1e-7, 0), ("18", "$18.", 1), ("1 + 1 = 2", "so #### 2", 1)]
    with Grader(RewardConfig(), has_labels=True) as grader, Grader(RewardConfig(), has_labels=False) as unlabelled:
        assert (grader.name, unlabelled.name) == ("math", "none")
        grades = grader.grade([attempts(text, label=label)[0] for text, label, _ in cases])
    assert grades.rewards == [reward for _, _, reward in cases]


def test_the_last_turn_that_has_an_answer_is_graded(math):
    episodes = {("3+4", "7"): 7, ("3+", "4"): 4, (r"\boxed{3}", "7"): 7, ("It is 7", "Done."): 7, ("#### 3", "5"): 5}
    for turns, answer in episodes.items():
        right, wrong = (
            Attempt(text="\n\n".join(turns), turns=turns, stopped=True, label=label, row={}) for label in (answer, 3)
        )
        assert math.grade([right, wrong]).rewards == [last_number(right), last_number(wrong)] == [1, 0]


def test_known_outcomes_are_counted_and_limited_with_the_rest():
    hung = ("timeout", "took over 5 s.")
    with users_grader(max_failed_fraction=0.5) as grader:
        grades = grader.grade([0.5, hung, *attempts("2", "None")], "abcd")
        assert grades.rewards == [0.5, None, 2, None]
        assert grades.metrics == {"reward/errors": 0, "reward/timeouts": 1, "reward/not_numbers": 1}
        with pytest.raises(InputError, match="failed on 2 of 3"):
            grader.grade([hung, *attempts("2", "None")])
    with users_grader("none") as grader:
        assert grader.grade([1.0, 0.0]).rewards == [1, 0]
        with pytest.raises(InputError, match=r"The rollout function failed on 1 of 2 .* b: it took over 5 s"):
            grader.grade([1.0, hung], "ab")


def test_a_reward_gets_no_key_to_the_servers_or_the_cluster(monkeypatch):
    names = ["SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "SGLANG_TEACHER_API_KEY", "RAY_AUTH_TOKEN", "JUDGE_API_KEY"]
    for name in names:
        monkeypatch.setenv(name, "made-up")
    with users_grader() as grader:
        assert grader.grade(attempts(*(f"{name!r} in os.environ" for name in names))).rewards == [0, 0, 0, 0, 1]


def test_sigterm_to_every_process_changes_no_grade():
    def signal_all(processes):
        for process in processes:
            process.terminate()

    with users_grader() as grader, ThreadPoolExecutor(1) as thread:
        watcher = psutil.Process(int(grader.grade(attempts("os.getppid()")).rewards[0]))
        signal_all([watcher, *watcher.children()])
        grades = thread.submit(grader.grade, attempts("1", "run_a_program()"))
        assert eventually(lambda: Path("started").exists())
        signal_all([watcher, *watcher.children(recursive=True)])
        assert grades.result(timeout=30).rewards == [1, 0]


def test_a_reward_in_the_main_script_is_copied_to_its_process(monkeypatch):
    weight = 4
    monkeypatch.setattr(sys.modules["__main__"], "reward", lambda attempt: weight * len(attempt.text), raising=False)
    with users_grader("__main__:reward") as grader:
        assert grader.grade(attempts("ab")).rewards == [8]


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
    assert math.grade([Attempt(text=text, stopped=True, label=label, row={})]).rewards == [reward]
