"""What is said of a module that is running out of range, and of serving a bf16 model in fp16."""

import json
import math
from collections.abc import Mapping, Sequence

import torch

from precision_plugin.auditing.trend import Forecast
from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.replay.origin import Origin
from precision_plugin.reporting.exclude_rules import exclude_rules, exclude_setting
from precision_plugin.reporting.headroom import FP16_LIMIT
from precision_plugin.settings import DTYPE_NAMES

_NAMED = 3
_MOST_RULES = 100
_THIN = 2
"""With less headroom than this, other inputs may well overflow."""


def will_overflow(
    origin: Origin, step: int, forecast: Forecast, was: float, behind: list[str], tree: ModelTree
) -> str:
    """`was` is the peak at `forecast.since`. The modules that are `behind` grow with it."""
    module, dtype = origin.module or ROOT, origin.dtype or torch.float16
    peak = origin.magnitude or 0
    when = round(step + forecast.steps_left, 1 - math.floor(math.log10(forecast.steps_left)))
    where = f" at {origin.location}" if origin.location else ""
    lines = [
        f"{label(module)} is on course to overflow {DTYPE_NAMES[dtype]} at about step {when:,.0f}",
        f"Its {origin.op}{where} reaches {figure(peak)}, up from {figure(was)} at step "
        f"{forecast.since:,}; the limit is {figure(torch.finfo(dtype).max)}.",
    ]
    if behind:
        lines.append(f"Growing close behind it: {_listed(behind, len(behind))}.")
    names = [name for name in (module, *behind) if name != ROOT][:_MOST_RULES]
    if names:
        them = "it" if names == [module] else "them"
        lines.append(f"Nothing was changed. To run {them} in fp32: {exclude_setting(names, tree)}")
    if module == ROOT:
        lines.append("The top-level code has no `exclude` rule. Call .float() on that op's inputs.")
    return "\n  ".join(lines)


def serving_in_fp16(
    step: int,
    peaks: Mapping[str, float],
    unfit: Sequence[str],
    count: int,
    rules: Mapping[str, str],
) -> str:
    """Of a bf16 run. `unfit` are the first of `count` modules that pass fp16's limit."""
    closest, peak = next(iter(peaks.items()))
    when = f"As audited at step {step:,}, the model"
    reach = f"{label(closest)} reaches {figure(peak)}, and the limit is {FP16_LIMIT:,.0f}"
    if not count:
        margin = ", but only just" if peak * _THIN > FP16_LIMIT else ""
        return f"{when} could be served in fp16{margin}: at most, {reach}."
    earlier = "" if peak > FP16_LIMIT else " An earlier batch has passed it."
    text = f"{when} could not be served in fp16 as it is: {reach}.{earlier}"
    if count > 1:
        text += f"\n  Beyond that limit: {_listed(unfit, count)}."
    if pasted := exclude_rules((), unfit[:_MOST_RULES], rules):
        which = "it" if count == 1 else "them" if count <= _MOST_RULES else "the largest"
        text += f"\n  To serve {which} in fp32: exclude={json.dumps(pasted, ensure_ascii=False)}"
    return text


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def label(name: str) -> str:
    if name == ROOT:
        return "the top-level code"
    return f"module {name}" if name[0].isdigit() else name


def _listed(names: Sequence[str], count: int) -> str:
    shown = [label(name) for name in names[:_NAMED]]
    return ", ".join(shown) + (f" and {count - len(shown):,} more" if count > len(shown) else "")
