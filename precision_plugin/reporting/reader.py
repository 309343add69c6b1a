"""Read `incidents.jsonl` in one pass, keeping little more than its numbers."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from precision_plugin.errors import SettingsError
from precision_plugin.reporting.downsampling import SERIES
from precision_plugin.reporting.folding import cause_of
from precision_plugin.reporting.jsonl_writer import FILE_NAME, FORMAT

SPAN_WIDTH = 3 + 3 * len(SERIES)

_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_MOST_STEPS = 10**12
_LARGEST_FIGURE = 1e100
"""An axis needs room to compute with. Past this a figure is drawn as infinite."""


@dataclass(frozen=True)
class Start:
    """The header of one stretch of training."""

    time: str
    dtype: str
    hardware: list[str]
    reasons: list[str]
    warnings: list[str]
    settings: dict[str, Any]
    observed: bool = False
    """Whether the run was only watched, and so changed in nothing."""


@dataclass
class Cause:
    """An incident, with all its repeats."""

    action: str
    text: str
    first: int
    last: int
    count: int = 0
    observed: bool = False
    """Whether it only would have been done."""


class Audited(NamedTuple):
    """The latest audit's figures."""

    step: int
    dtype: str
    peaks: dict[str, float]
    """Of the closest modules, the largest first."""
    underflow: float | None
    unfit: list[str]
    """In bf16, the largest of the modules that pass fp16's limit."""
    unfit_count: int


class Run:
    """All that a journal says. A row that is not as the format defines it raises."""

    def __init__(self) -> None:
        self.starts: list[Start] = []
        self.spans = array("d")
        """Step, last and count, then the low, mean and high of each series, for each span."""
        self.marks: dict[str, list[int]] = defaultdict(list)
        """The steps at which each action was taken."""
        self.observed_marks: dict[str, list[int]] = defaultdict(list)
        """Those at which it only would have been."""
        self.audits = array("d")
        """The step, the largest peak and the share that underflows, for each audit."""
        self.audited: Audited | None = None
        self.causes: dict[Hashable, Cause] = {}
        self.promotions: dict[str, Cause | None] = {}
        """Those in force at the end. One from a checkpoint may have no cause in this file."""
        self.advised: dict[str, Cause] = {}
        """The promotions that an observed run would have had."""
        self.rules: dict[str, str] = {}
        """The `exclude` rule of each module whose name would match others too."""
        self.steps = 0
        self.ended = False
        self.damaged_lines = 0
        self._just_started = False

    def add(self, row: dict[str, Any]) -> None:
        match row["type"]:
            case "span":
                self._add_span(row)
            case "incident":
                self._add_incident(row)
            case "headroom":
                self._add_headroom(row)
            case "start":
                self._add_start(row)
            case "promoted":
                self._keep_only(row["promoted"])
            case "end":
                self._add_end(row)

    def _add_start(self, row: dict[str, Any]) -> None:
        if type(row["format"]) is int and row["format"] > FORMAT:
            raise _OtherFormat(row["format"])
        if row["format"] != FORMAT:
            raise ValueError(row["format"])
        hardware, reasons, warnings = map(
            _texts, (row["hardware"], row["reasons"], row["warnings"])
        )
        settings = {**row["settings"], "exclude": _texts(row["settings"].get("exclude", []))}
        if any(isinstance(v, list | dict) for k, v in settings.items() if k != "exclude"):
            raise TypeError(settings)
        rules = row.get("rules", {})
        self.rules = dict(zip(rules, _texts(list(rules.values())), strict=True))
        time, dtype = _texts([row["time"], row["dtype"]])
        observed = row.get("observed") is True
        self.starts.append(Start(time, dtype, hardware, reasons, warnings, settings, observed))
        self.ended, self._just_started = False, True

    def _add_span(self, row: dict[str, Any]) -> None:
        loss, scale, norm = row["loss"], row["scale"], row["grad_norm"]
        first, last, count = map(_count, (row["step"], row["last"], row["count"]))
        figures = [first, last, count, *map(_figure, (*loss, *scale, *norm))]
        if not (len(loss) == len(scale) == len(norm) == 3 and count >= 1):
            raise ValueError(row)
        self._reach(first, last)
        self.spans.fromlist(figures)

    def _add_headroom(self, row: dict[str, Any]) -> None:
        step, (dtype,) = _count(row["step"]), _texts([row["dtype"]])
        peaks = {name: _figure(peak) for name, peak in row["peaks"].items()}
        underflow = None if row["underflow"] is None else float(row["underflow"])
        are_sizes = peaks and all(0 < peak < math.inf for peak in peaks.values())
        if not (are_sizes and 0 <= (underflow or 0) <= 1):
            raise ValueError(row)
        unfit = _texts(row.get("unfit", self.audited.unfit if self.audited else []))
        count = _count(row.get("unfit_count", 0))
        self.audited = Audited(step, dtype, peaks, underflow, unfit[:count], count)
        share = math.nan if underflow is None else underflow
        self.audits.fromlist([step, max(peaks.values()), share])

    def _add_incident(self, row: dict[str, Any]) -> None:
        step, action, key = _count(row["step"]), str(row["action"]), cause_of(row)
        if action != "upcast":  # which comes before a checkpoint has set the step
            self._reach(step, step)
        text = (
            row["message"].removeprefix(f"step {step}: ").removeprefix(f"step {step} (observed): ")
        )
        if action == "rollback":  # each goes back to another step
            key = key, text
        # A warning is given, and a failure happens, whether or not the run may be changed.
        observed = row.get("observed") is True and action not in ("warning", "failure")
        if (cause := self.causes.get((key, observed))) is None:
            cause = self.causes[key, observed] = Cause(action, text, step, step, observed=observed)
        cause.last = step
        cause.count += 1
        (self.observed_marks if observed else self.marks)[action].append(step)
        if action == "promote" and row["module"] is not None:
            name, promotion = str(row["module"]), Cause(action, text, step, step, 1, observed)
            if observed:
                self.advised.setdefault(name, promotion)
            else:
                self.promotions[name] = promotion

    def _add_end(self, row: dict[str, Any]) -> None:
        if row["promoted"] is not None:
            self._keep_only(row["promoted"])
        self.steps, self.ended = _count(row["step"]), True

    def _keep_only(self, names: list[str]) -> None:
        if self.starts and self.starts[-1].observed:  # it lists those that it would have had
            self.advised = {name: each for name, each in self.advised.items() if name in names}
            names = []
        self.promotions = {name: self.promotions.get(name) for name in _texts(names)}

    def _reach(self, first: int, last: int) -> None:
        if self._just_started:  # a checkpoint holds only the promotions made before it
            self._just_started, self.steps = False, 0
            self.promotions = {
                name: cause
                for name, cause in self.promotions.items()
                if (cause.first if cause else 0) < first
            }
        self.steps = max(self.steps, last + 1)


class _OtherFormat(Exception):
    """The log is from a release with a later format."""


def read(path: Path) -> Run:
    run = Run()
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in filter(str.strip, file):
            try:
                run.add(json.loads(line))
            except _OtherFormat as found:
                raise SettingsError(
                    f"{path} has format {found.args[0]!r}, and this version of precision-plugin "
                    f"reads format {FORMAT}. Upgrade it."
                ) from None
            except _DAMAGE:
                run.damaged_lines += 1
    if not run.starts and (run.spans or run.causes):  # the header itself was damaged
        unknown = Start("at an unknown time", "auto", ["unknown hardware"], [], [], {"exclude": []})
        run.starts.append(unknown)
    if not run.starts:
        raise SettingsError(f'{path} is not an {FILE_NAME}: it has no "start" line in UTF-8 JSON.')
    return run


def _count(value: Any) -> int:
    if not 0 <= (count := int(value)) <= _MOST_STEPS:
        raise ValueError(value)
    return count


def _figure(value: Any) -> float:
    figure = float(value)
    if abs(figure) > _LARGEST_FIGURE:
        return math.copysign(math.inf, figure)
    return 0.0 if abs(figure) < 1 / _LARGEST_FIGURE else figure


def _texts(value: Any) -> list[str]:
    if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        raise TypeError(value)
    return value
