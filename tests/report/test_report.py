"""The page, read back as a browser would parse it."""

import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from megatron_rl.cli import app
from megatron_rl.report.charts import Columns, Series, curves
from megatron_rl.report.run import Step, read_run

RELEASED = Path(__file__).parents[1] / "stored/54e4c8a/run/out"


class Page(HTMLParser):
    """Attributes:
    elements: Each one's tag, attributes, own text, and the title of the chart that it follows.
    """

    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self._caption = source, [], None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", "chart": self._caption, **dict(attributes)})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data
            if self.elements[-1]["tag"] == "figcaption":
                self._caption = data

    def texts(self, tag):
        return [one["text"].strip() for one in self.elements if one["tag"] == tag]

    def within(self, chart, key):
        return [one for one in self.elements if one["chart"] == chart and key in one]

    def readings(self, chart):
        return [one["data-tip"].splitlines() for one in self.within(chart, "data-tip")]


def write_lines(path, lines, end=""):
    path.write_text("".join(json.dumps({"version": 1, **line}) + "\n" for line in lines) + end)


def run_report(folder, *options):
    return CliRunner().invoke(app, ["report", str(folder), *options])


def page_of(folder, lines=None, end=""):
    if lines:
        write_lines(folder / "metrics.jsonl", [{"phase": "rl", **line} for line in lines], end)
    result = run_report(folder)
    assert result.exit_code == 0, result.output
    return Page((folder / "report.html").read_text(encoding="utf-8"))


def sample(step, response="4", **fields):
    one = {"reward": 1.0, "where": "rows, line 1", "prompt": "2+2", "label": None, "response": response, **fields}
    return {"step": step, "best": one, "worst": one}


def test_a_released_run_is_reported_without_torch(tmp_path):
    script = "import atexit, sys; from megatron_rl.cli import app; atexit.register(lambda: print(*sys.modules)); app()"
    command = [sys.executable, "-c", script, "report", RELEASED, "--output", tmp_path / "page.html"]
    assert "torch" not in subprocess.check_output(command, text=True, timeout=120).split()
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert {"Response length in tokens", "Entropy", "Train-inference gap in log-probs"} < {*page.texts("figcaption")}
    assert page.readings("Reward") == [
        ["Step 0", "held-out: 0.188"],
        ["Step 1", "training: 0.234"],
        ["Step 2", "training: 0.188", "held-out: 0.271"],
    ]
    assert page.readings("Seconds for each step")[1][1:3] == ["Total: 269 ms", "Weight update: 1.19 ms"]
    assert "11 19 user 24" in page.texts("pre")


@pytest.mark.parametrize("values", [[0.3, 0.9, 0.45], [-1200.0, 40.0, 3.0], [1e-7, 3e-4, 0.02]])
def test_each_point_lies_where_the_axes_labels_say(tmp_path, values):
    page = page_of(tmp_path, [{"step": step, "grad_norm": value} for step, value in enumerate(values, 1)])
    labels = list(page.within("Gradient norm", "style"))
    xs, ys = (
        [
            (float(one["text"].replace("k", "e3")), float(re.split("[:%]", one["style"])[1]))
            for one in labels
            if one["class"] == axis
        ]
        for axis in "xy"
    )
    (low, bottom), (high, top) = ys[0], ys[-1]
    [line] = page.within("Gradient norm", "points")
    for point, (_, left), value in zip(line["points"].split(), xs, values, strict=True):
        x, y = map(float, point.split(","))
        share = (bottom - y) / (bottom - top)
        read = low * (high / low) ** share if min(values) == 1e-7 else low + share * (high - low)
        assert (x, read) == (left, pytest.approx(value, rel=0.03))


def test_a_runs_text_stays_text_and_the_page_loads_nothing(tmp_path):
    text = '</pre><script>alert(1)</script><img src="x"> &amp; "'
    (folder := tmp_path / "<b>run").mkdir()
    prompt = [{"role": "user", "content": text}]
    fields = {"prompt": prompt, "label": {text: 1}, "where": f"https://me:secret@host/ {text}", "reward": text}
    write_lines(folder / "samples.jsonl", [sample(1, f"{text}\x1b\u202e\ud800", **fields)])
    page = page_of(folder, [{"step": 1, 'eval/"><img>/reward/mean': 1}, {"step": 2, "phase": text, "loss": 1}])
    assert {f"user: {text}", text + r"\x1b\u202e\ud800"} < set(page.texts("pre"))
    assert page.texts("h1") == ["<b>run"]
    assert not {one["tag"] for one in page.elements} & {"script", "img", "link", "a"}
    assert not any(one.keys() & {"src", "href"} for one in page.elements)
    assert not re.search(r"url\(|@import|secret", page.source)


def test_only_the_wait_counts_for_asynchronous_rollouts(tmp_path):
    times = {"time/generate": 9, "time/reward": 2, "time/train": 5, "time/train/scoring": 1, "time/sync": 1}
    lines = [
        {"step": 1, **times, "time/save": 3, "time/step": 21},
        {"step": 2, **times, "time/wait": 2, "time/step": 8},
    ]
    in_turn, overlapped = (", ".join(one[1:]) for one in page_of(tmp_path, lines).readings("Seconds for each step"))
    assert in_turn == (
        "Total: 21 s, Weight update: 1 s, Generation: 9 s, Rewards: 2 s, Scoring: 1 s, Training: 4 s, Saving: 3 s, "
        "Other: 1 s"
    )
    assert overlapped == "Total: 8 s, Weight update: 1 s, Waiting for rollouts: 2 s, Scoring: 1 s, Training: 4 s"


def test_a_late_evaluation_joins_its_step_and_a_half_written_line_is_no_fault(tmp_path):
    lines = [{"step": 1, "reward/mean": 0.5, "time/train": 2, "time/step": 2}]
    lines += [{"step": 1, "phase": "eval", "eval/math/seen/reward/mean": 0.25, "time/eval": 1, "time/step": 1}]
    write_lines(tmp_path / "samples.jsonl", [sample(1)], end='{"version": 1, "step": 2, "be')
    page = page_of(tmp_path, lines, end='{"version": 1, "step": 2, "pha')
    assert page.readings("Reward") == [["Step 1", "training: 0.5", "held-out math (seen prompts): 0.25"]]
    assert page.readings("Seconds for each step") == [["Step 1", "Total: 3 s", "Training: 2 s", "Evaluation: 1 s"]]
    assert (len(page.texts("details")), read_run(tmp_path).warnings) == (1, [])


def test_damaged_and_repeated_lines_are_named(tmp_path):
    page = page_of(tmp_path, [{"step": 1, "loss": 1}, {"step": "2"}, {"step": 1, "loss": 3}], end="\0\0\n")
    assert page.readings("Loss") == [["Step 1", "training: 3"]]
    for shown in (page.source, run_report(tmp_path).stderr):
        assert "line 2 and 1 more: not a line of metrics" in shown
        assert "line 3: a step comes again" in shown


def test_a_long_run_keeps_its_spikes_and_its_steps_that_are_not_finite(tmp_path):
    norms = {4321: 900.0, 77: None, 78: math.inf}
    page = page_of(tmp_path, [{"step": step, "grad_norm": norms.get(step, 1.0)} for step in range(1, 10_001)])
    assert ["Steps 4,301 to 4,350", "policy: 19 (1 to 900)"] in page.readings("Gradient norm")
    assert "Not finite in 2 steps, first in step 77." in page.texts("p")
    assert len(page.source) < 50_000


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.integers(0, 3000), st.floats(-1e99, 1e99) | st.just(math.nan), min_size=1), st.booleans())
def test_any_values_stay_inside_their_chart(values, logarithmic):
    values = dict(sorted(values.items()))
    columns = Columns([Step(step, "rl", {}) for step in values])
    page = Page(curves("Chart", [Series("one", 0, values)], columns, logarithmic=logarithmic))
    places = [float(part) for one in page.within("Chart", "points") for part in re.split("[ ,]", one["points"])]
    assert all(0 <= place <= 100 for place in places)
    assert bool(places) == any(map(math.isfinite, values.values()))


def test_little_of_a_large_samples_file_is_read_and_a_long_response_keeps_its_ends(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    write_lines(tmp_path / "metrics.jsonl", [{"step": 1}])
    write_lines(tmp_path / "samples.jsonl", [sample(step, f"first{'.' * 30_000}last") for step in range(1, 501)])
    before, steps = bytes_read(), [line["step"] for line in read_run(tmp_path).samples]
    assert bytes_read() - before < (tmp_path / "samples.jsonl").stat().st_size / 10
    assert (len(steps), steps[0], steps[-1]) == (12, 1, 500)
    assert re.search(r"first\.+<mark>10,009 characters left out</mark>\.+last</pre>", page_of(tmp_path).source)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "There is no"), ("", "has no whole line"), ('{"version": 2, "step": 1}', "has version 2")],
)
def test_a_folder_with_no_usable_metrics_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "metrics.jsonl").write_text(content)
    result = run_report(tmp_path)
    assert (result.exit_code, message in result.stderr, (tmp_path / "report.html").exists()) == (2, True, False)


def test_only_an_earlier_report_is_replaced(tmp_path):
    metrics = Path(shutil.copy(RELEASED / "metrics.jsonl", tmp_path))
    assert page_of(tmp_path).source == page_of(tmp_path).source
    result = run_report(tmp_path, "--output", str(metrics))
    assert (result.exit_code, "is not a report" in result.stderr) == (2, True)
    assert metrics.read_bytes() == (RELEASED / "metrics.jsonl").read_bytes()
