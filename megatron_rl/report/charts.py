"""Charts over the steps, with no script. The SVG stretches to any width, and the labels around it are HTML.

A long run is drawn in a bounded number of columns, each for several steps.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from megatron_rl.report.markup import number, plural, text, time_span
from megatron_rl.report.run import Step

_MOST_COLUMNS, _MOST_DOTS = 200, 40


class Series(NamedTuple):
    label: str
    colour: int
    values: Mapping[int, float]  # by step


class Columns:
    """The horizontal axis, which all charts share. Places are in percent.

    Attributes:
        width: The steps in a column.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._first, self._last = steps[0].number, steps[-1].number
        # With a round width, each column has as many of the periodic saves and evaluations as the next.
        self.width = int(_round_gap(max((self._last - self._first) / _MOST_COLUMNS, 1)))
        self._origin = self._first if self.width == 1 else max(self._first, 1)  # step 0 joins the first column
        self.count = (self._last - self._origin) // self.width + 1
        self.changes = [new for old, new in pairwise(steps) if old.phase not in (new.phase, "eval")]

    def gather(self, values: Mapping[int, float]) -> dict[int, list[float]]:
        columns = defaultdict(list)
        for step, value in values.items():
            columns[max(step - self._origin, 0) // self.width].append(value)
        return columns

    def place(self, step: float) -> float:
        return 100 * (step - self._origin + 0.5) / (self.count * self.width)

    def middle(self, column: int) -> float:
        return 100 * (column + 0.5) / self.count

    def name(self, column: int) -> str:
        start = self._origin + column * self.width
        first, last = start if column else self._first, min(start + self.width - 1, self._last)
        return f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"

    def ticks(self) -> list[int]:
        gap = int(_round_gap(max((self._last - self._first) / 5, 1)))
        return list(range(-(-self._first // gap) * gap, self._last + 1, gap))


class _Scale:
    """The vertical axis, from a round number to a round number."""

    def __init__(self, low: float, high: float, *, logarithmic: bool = False) -> None:
        self._logarithmic = logarithmic = logarithmic and low > 1e-100 and high > 20 * low
        if logarithmic:
            low, high = math.log10(low), math.log10(high)
        elif high - low <= max(abs(high), 1e-94) * 1e-6:  # a constant
            low, high = (min(2 * low, 0), max(2 * high, 0)) if abs(high) > 1e-94 else (0, 1)
        gap = _round_gap(max((high - low) / 4, 1 if logarithmic else 0))
        marks = [gap * at for at in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
        self._low, self._high = marks[0], marks[-1]
        self.ticks = [10.0**mark for mark in marks] if logarithmic else marks

    def place(self, value: float) -> float:
        """From the top."""
        return 100 * (self._high - (math.log10(value) if self._logarithmic else value)) / (self._high - self._low)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _tick(value: float) -> str:
    size, letter = (1e6, "M") if 1e6 <= abs(value) < 1e9 else (1e3, "k") if 1e3 <= abs(value) < 1e6 else (1, "")
    return number(value / size, 7) + letter


def _finite(values: Iterable[float]) -> list[float]:
    return list(filter(math.isfinite, values))


def curves(title: str, series: Sequence[Series], columns: Columns, *, logarithmic: bool = False) -> str:
    values = _finite(value for one in series for value in one.values.values())
    scale = _Scale(min(values, default=0), max(values, default=0), logarithmic=logarithmic)
    shapes, readings = "", defaultdict(list)
    for one in series:
        gathered = columns.gather(one.values)
        finite = {column: _finite(found) for column, found in gathered.items()}
        shapes += f'<g class="c{one.colour}">{_curve(finite, columns, scale)}</g>'
        for column, found in finite.items():
            spread = f" ({number(min(found))} to {number(max(found))})" if found[1:] else ""
            readings[column].append(f"{one.label}: {number(fmean(found) if found else math.nan)}{spread}")
            if len(found) < len(gathered[column]):
                shapes += f'<path class="broken" d="M{columns.middle(column):.2f},94V100"/>'
    legend = "".join(
        f"<li>{swatch(one.colour)}{text(one.label)} <b>{number(one.values[max(one.values)])}</b></li>" for one in series
    )
    broken = sorted({step for one in series for step, value in one.values.items() if not math.isfinite(value)})
    plot = _plot(title, shapes, readings, columns, scale)
    if broken:
        plot += f'<p class="fault">Not finite in {plural(len(broken), "step")}, first in step {broken[0]:,}.</p>'
    return f'<figure><figcaption>{title}</figcaption><ul class="legend">{legend}</ul>{plot}</figure>'


def _curve(values: Mapping[int, list[float]], columns: Columns, scale: _Scale) -> str:
    """Each column's mean, in a band from its least value to its greatest. A column with no finite value is a gap."""
    shapes = ""
    for is_finite, stretch in groupby(values.items(), key=lambda item: bool(item[1])):
        if not is_finite:
            continue
        found = list(stretch)
        means, lows, highs = (
            [f"{columns.middle(column):.2f},{scale.place(reduce(own)):.2f}" for column, own in found]
            for reduce in (fmean, min, max)
        )
        if lows != highs:
            shapes += f'<polygon class="band" points="{" ".join(highs + lows[::-1])}"/>'
        shapes += f'<polyline class="line" points="{" ".join(means)}"/>'
        if len(values) <= _MOST_DOTS or len(found) == 1:  # a circle would stretch with the chart
            shapes += f'<path class="dots" d="{"".join(f"M{point}h0" for point in means)}"/>'
    return shapes


def stacked_seconds(series: Sequence[Series], columns: Columns) -> str:
    means = [{column: fmean(found) for column, found in columns.gather(one.values).items()} for one in series]
    totals = {column: sum(own[column] for own in means) for column in means[0]}
    unit, size = ("Minutes", 60) if max(totals.values()) > 600 else ("Seconds", 1)
    scale, below = _Scale(0, max(totals.values()) / size), dict.fromkeys(totals, 0.0)
    readings = {column: [f"Total: {time_span(total)}"] for column, total in totals.items()}
    shapes, half = "", (40 if columns.count <= 2 * _MOST_DOTS else 50) / columns.count
    for one, own in zip(series, means, strict=True):
        bars = ""
        for column, seconds in own.items():
            if seconds:
                bottom, top = scale.place(below[column] / size), scale.place((below[column] + seconds) / size)
                bars += f"M{columns.middle(column) - half:.3f},{bottom:.2f}V{top:.2f}h{2 * half:.3f}V{bottom:.2f}z"
                below[column] += seconds
                readings[column].append(f"{one.label}: {time_span(seconds)}")
        shapes += f'<path class="bars c{one.colour}" d="{bars}"/>'
    title = f"{unit} for each step"
    plot = _plot(title, shapes, readings, columns, scale)
    return f'<figure class="tall"><figcaption>{title}</figcaption>{plot}</figure>'


def swatch(colour: int) -> str:
    return f'<i class="swatch c{colour}"></i>'


def _plot(title: str, shapes: str, readings: Mapping[int, list[str]], columns: Columns, scale: _Scale) -> str:
    """`readings` has the lines that appear when the pointer is over a column."""
    grid = "".join(f"M0,{scale.place(tick):.2f}H100" for tick in scale.ticks)
    labels = [f'<span class="y" style="top:{scale.place(y):.2f}%">{_tick(y)}</span>' for y in scale.ticks]
    labels += [f'<span class="x" style="left:{columns.place(x):.2f}%">{_tick(x)}</span>' for x in columns.ticks()]
    labels += [
        f'<span class="change" style="left:{columns.place(step.number - 0.5):.2f}%">{text(step.phase.upper())}</span>'
        for step in columns.changes
    ]
    tips = (
        text("\n".join([columns.name(column), *readings[column]])) if column in readings else ""
        for column in range(columns.count)
    )
    areas = "".join(f'<i data-tip="{tip}"></i>' if tip else "<i></i>" for tip in tips)
    return (
        f'<div class="plot"><svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="{title}">'
        f'<path class="grid" d="{grid}"/>{shapes}</svg>{"".join(labels)}<div class="tips">{areas}</div></div>'
    )
