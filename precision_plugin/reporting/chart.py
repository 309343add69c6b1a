"""Draw a run as SVG. No text from the log goes in, where matplotlib would read `$` as maths."""

import io
import math
import re

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

from precision_plugin.reporting.downsampling import SERIES
from precision_plugin.reporting.headroom import FP16_LIMIT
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
_LIMIT = "#dc2626"
WIDE, NARROW = 10.5, 3.9
"""In inches. A phone gets a drawing of its own, or its text would be too small to read."""
_COLUMNS_PER_INCH = 76
_MARKS_PER_INCH = 30
"""Marks that are closer than this overlap."""
_SPARE_DIGITS = re.compile(r"(?<=\.\d\d)\d+")
_COORDINATES = re.compile(r' [dxy]="[^"]*"')
_MOST_RULES = 40
_METADATA = ("Creator", "Date", "Format", "Type")
_STYLE = {
    "svg.fonttype": "none",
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


def draw(run: Run, width: float = WIDE) -> str:
    spans = np.frombuffer(run.spans).reshape(-1, SPAN_WIDTH)
    marks, observed = (
        {action: _spread(steps[action], width) for action in COLOURS if action in steps}
        for steps in (run.marks, run.observed_marks)
    )
    audits = np.frombuffer(run.audits).reshape(-1, 3)
    has_underflow = bool((audits[:, 2] > 0).any())
    redone = _redone(spans[:, 0])
    heights = [0.2 * max(len(marks | observed), 1), 1.6, 0.8, 1.1]
    heights += [1.1] * bool(len(audits)) + [0.8] * has_underflow
    # The salt keeps the ids of a page's two drawings apart.
    with matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": f"precision {width}"}]):
        figure = Figure(figsize=(width, sum(heights) + 0.8), layout="constrained")
        lanes, *panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        _draw_lanes(lanes, marks, observed)
        for index, (name, panel) in enumerate(zip(SERIES, panels, strict=False)):
            columns = spans[:, [0, 1, 2, *range(3 + 3 * index, 6 + 3 * index)]]
            _draw_series(panel, columns[redone], _REDONE)
            _draw_series(panel, columns[~redone], _LINE)
            _draw_axis(panel, name, columns[:, 3:])
        if len(audits):
            is_bf16, promoted = run.starts[-1].dtype == "bf16", marks.get("promote", np.empty(0))
            _draw_headroom(panels[len(SERIES)], audits, promoted, is_bf16)
        if has_underflow:
            _draw_underflow(panels[-1], audits)
        for panel in panels:
            _draw_rules(panel, observed | marks)
        panels[-1].set_xlabel("Step")
        ticks = MaxNLocator(10 if width == WIDE else 3, integer=True, steps=[1, 2, 5, 10])
        panels[-1].xaxis.set_major_locator(ticks)
        panels[-1].xaxis.set_major_formatter("{x:,.0f}")
        figure.align_ylabels(panels)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(_METADATA))
    text = svg.getvalue()[svg.getvalue().index("<svg") :]
    return _COORDINATES.sub(lambda found: _SPARE_DIGITS.sub("", found[0]), text)


def _draw_lanes(axes: Axes, marks: dict[str, Floats], observed: dict[str, Floats]) -> None:
    """What only would have been done is a ring."""
    actions = [action for action in COLOURS if action in marks | observed]
    for lane, action in enumerate(actions):
        for steps, marker, size, width in ((marks, "|", 9, 2.2), (observed, "o", 6, 1.4)):
            x, colour = steps.get(action, np.empty(0)), COLOURS[action]
            axes.plot(x, np.full(len(x), lane), marker, c=colour, ms=size, mew=width, mfc="none")
    axes.set_yticks(range(len(actions)), [f"{NOUNS[action]}s" for action in actions])
    axes.set_ylim(max(len(actions), 1) - 0.5, -0.5)
    axes.grid(axis="y")
    axes.spines["bottom"].set_visible(False)
    axes.set_visible(bool(actions))


def _draw_headroom(axes: Axes, audits: Floats, promoted: Floats, is_bf16: bool) -> None:
    """It is against fp16's limit in bf16 too, whose own is too far away to draw."""
    headroom = FP16_LIMIT / audits[:, 1]
    _draw_audits(axes, audits[:, 0], headroom, np.fmin, breaks=promoted)
    axes.axhline(1, color=_LIMIT, linewidth=0.9)
    axes.set_yscale("log")
    low, high = min(headroom.min(), 1) / 1.5, max(headroom.max(), 10) * 1.5
    axes.set_ylim(low, high)
    stride = math.ceil(math.log10(high / low) / 4)
    powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    axes.set_yticks([10.0**power for power in powers if power % stride == 0])
    _label_axis(axes, "fp16 headroom" if is_bf16 else "Headroom", "{x:,.7g}\N{MULTIPLICATION SIGN}")


def _draw_underflow(axes: Axes, audits: Floats) -> None:
    steps, _, shares = audits[np.isfinite(audits[:, 2])].T
    _draw_audits(axes, steps, 100 * shares, np.fmax, breaks=np.empty(0))
    axes.set_ylim(0, max(115 * shares.max(), 1))
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    _label_axis(axes, "Underflow", "{x:g}%")


def _draw_audits(
    axes: Axes, steps: Floats, values: Floats, worst: np.ufunc, breaks: Floats
) -> None:
    """Of the audits that share a column of pixels, draw the `worst`. No line crosses `breaks`."""
    redone = _redone(steps)
    for chosen, colour in ((redone, _REDONE), (~redone, _LINE)):
        if chosen.any():
            order = np.argsort(steps[chosen], kind="stable")
            x, y = steps[chosen][order], values[chosen][order]
            _, starts = np.unique(_column(x, _columns_in(axes)), return_index=True)
            x, y, line = x[starts], worst.reduceat(y, starts), ".-" if len(starts) < 100 else "-"
            cuts = np.searchsorted(x, breaks, side="right")
            x, y = np.insert(x, cuts, np.nan), np.insert(y, cuts, np.nan)
            axes.plot(x, y, line, c=colour, lw=1.2, clip_on=False)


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
    _, starts = np.unique(_column(first, _columns_in(axes)), return_index=True)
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
    _label_axis(axes, _TITLES[name], "{x:,.7g}")


def _label_axis(axes: Axes, title: str, figures: str) -> None:
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: figures.format(x=value)))
    axes.set_ylabel(title)
    axes.grid(axis="y")
    axes.set_axisbelow(True)


def _redone(steps: Floats) -> NDArray[np.bool_]:
    """Find the spans that a later one went back over, as after a resume from a checkpoint."""
    earliest_to_come = np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1]
    return earliest_to_come[1:] <= steps


def _spread(steps: list[int], width: float) -> Floats:
    """Keep one step for each place that a mark can have."""
    ordered = np.sort(np.array(steps, dtype=np.float64))
    return ordered[np.unique(_column(ordered, width * _MARKS_PER_INCH), return_index=True)[1]]


def _columns_in(axes: Axes) -> float:
    return axes.figure.bbox.width / axes.figure.dpi * _COLUMNS_PER_INCH


def _column(ordered: Floats, columns: float) -> Floats:
    column: Floats = (ordered - ordered[0]) * columns // max(ordered[-1] - ordered[0], 1)
    return column
