"""Draw a run as SVG. No text from the log goes in, where matplotlib would read `$` as maths."""

import io

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

from precision_plugin.reporting.downsampling import SERIES
from precision_plugin.reporting.reader import SPAN_WIDTH, Run
from precision_plugin.reporting.summary import NOUNS

Floats = NDArray[np.float64]

COLOURS = {
    "promote": "#7c3aed",
    "rollback": "#dc2626",
    "restore": "#db2777",
    "skip": "#d97706",
    "warning": "#a16207",
    "failure": "#2563eb",
    "rescale": "#0d9488",
    "upcast": "#64748b",
}

_TITLES = {"loss": "Loss", "scale": "Loss scale", "grad_norm": "Gradient norm"}
_LINE, _REDONE, _INK, _GRID = "#2563eb", "#a8b1bf", "#475569", "#e8ecf1"
_COLUMNS = 800
_MOST_RULES = 40
_METADATA = ("Creator", "Date", "Format", "Type")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "precision-plugin",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.edgecolor": _GRID,
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.xmargin": 0.015,
    "figure.constrained_layout.hspace": 0.07,
    "grid.color": _GRID,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


def draw(run: Run) -> str:
    spans = np.frombuffer(run.spans).reshape(-1, SPAN_WIDTH)
    marks = {action: _spread(run.marks[action]) for action in COLOURS if action in run.marks}
    redone = _redone(spans[:, 0])
    heights = [0.2 * max(len(marks), 1), 1.6, 0.8, 1.1]
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(10.5, sum(heights) + 0.8), layout="constrained")
        lanes, *panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        _draw_lanes(lanes, marks)
        for index, (name, panel) in enumerate(zip(SERIES, panels, strict=True)):
            columns = spans[:, [0, 1, 2, *range(3 + 3 * index, 6 + 3 * index)]]
            _draw_series(panel, columns[redone], _REDONE)
            _draw_series(panel, columns[~redone], _LINE)
            _draw_axis(panel, name, columns[:, 3:])
            _draw_rules(panel, marks)
        panels[-1].set_xlabel("Step")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        panels[-1].xaxis.set_major_formatter("{x:,.0f}")
        figure.align_ylabels(panels)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(_METADATA))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _draw_lanes(axes: Axes, marks: dict[str, Floats]) -> None:
    for lane, (action, steps) in enumerate(marks.items()):
        axes.plot(steps, np.full(len(steps), lane), "|", color=COLOURS[action], ms=9, mew=2.2)
    axes.set_yticks(range(len(marks)), [f"{NOUNS[action]}s" for action in marks])
    axes.set_ylim(max(len(marks), 1) - 0.5, -0.5)
    axes.grid(axis="y")
    axes.spines["bottom"].set_visible(False)
    axes.set_visible(bool(marks))


def _draw_rules(axes: Axes, marks: dict[str, Floats]) -> None:
    """Carry the incidents that change the model down through a panel, if they would not hide it."""
    for action, steps in marks.items():
        if action in ("promote", "rollback") and len(steps) <= _MOST_RULES:
            for step in steps:
                axes.axvline(step, color=COLOURS[action], linewidth=0.8, dashes=(4, 3), zorder=1)


def _draw_series(axes: Axes, spans: Floats, colour: str) -> None:
    """Merge the spans that share a column of pixels. The band keeps their extremes."""
    if not len(spans):
        return
    first, last, count, low, mean, high = spans[np.argsort(spans[:, 0], kind="stable")].T
    _, starts = np.unique(_column(first), return_index=True)
    x = (first[starts] + np.maximum.reduceat(last, starts)) / 2
    low, high = np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.add.reduceat(mean * count, starts) / np.add.reduceat(count, starts)
    axes.fill_between(x, low, high, facecolor=(colour, 0.2), edgecolor=(colour, 0.45), lw=0.8)
    axes.plot(x, mean, color=colour, linewidth=1.2, marker="." if len(x) < 50 else "")
    if len(broken := x[~np.isfinite(mean)]):
        top = axes.get_xaxis_transform()
        axes.plot(broken, np.ones(len(broken)), "kx", ms=4, transform=top, clip_on=False)


def _draw_axis(axes: Axes, name: str, values: Floats) -> None:
    finite = values[np.isfinite(values)]
    if len(finite) and finite.min() > 0:
        low, high = finite.min(), finite.max()
        if name == "scale":
            axes.set_yscale("log", base=2)
            axes.set_ylim(low / 1.5, high * 1.5)
            powers = np.arange(np.floor(np.log2(high / low)) + 1)
            axes.set_yticks(high / 2 ** powers[:: 1 + (len(powers) - 1) // 4])
        elif high > 20 * low:
            axes.set_yscale("log")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    axes.set_ylabel(_TITLES[name])
    axes.grid(axis="y")
    axes.set_axisbelow(True)


def _redone(steps: Floats) -> NDArray[np.bool_]:
    """Find the spans that a later one went back over, as after a resume from a checkpoint."""
    earliest_to_come = np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1]
    return earliest_to_come[1:] <= steps


def _spread(steps: list[int]) -> Floats:
    """Keep one step for each column of pixels."""
    ordered = np.sort(np.array(steps, dtype=np.float64))
    return ordered[np.unique(_column(ordered), return_index=True)[1]]


def _column(ordered: Floats) -> Floats:
    column: Floats = (ordered - ordered[0]) * _COLUMNS // max(ordered[-1] - ordered[0], 1)
    return column
