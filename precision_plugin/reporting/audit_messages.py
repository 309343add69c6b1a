"""What the audit says of a fault that stays finite, and of what it could not check."""

import math
from collections.abc import Sequence

from precision_plugin.auditing.findings import Finding
from precision_plugin.auditing.suspects import Harm
from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.replay.origin import Origin
from precision_plugin.reporting import observed_messages
from precision_plugin.reporting.exclude_rules import exclude_setting
from precision_plugin.reporting.messages import describe_for
from precision_plugin.settings import DTYPE_NAMES

_NAMED = 3


def promoted(name: str, finding: Finding, tree: ModelTree | None = None) -> str:
    """`name` is one of `finding.modules`."""
    is_only_one_named = finding.victim is None and finding.shown_by in (None, name)
    subject = "It" if name == finding.origin.module and is_only_one_named else _label(name)
    # The replay proved them together, and one alone may not be enough.
    together = [each for each in finding.modules if each != ROOT]
    advice = f"\n  To start that way: {exclude_setting(together, tree)}" if name != ROOT else ""
    return f"{_fault(finding, name)}\n  {subject} now runs in fp32, and {_after(finding)}.{advice}"


def scale_raised(finding: Finding) -> str:
    return (
        f"{_fault(finding)}\n  The loss scale is now {finding.scale:,.10g}, and {_after(finding)}."
    )


def buffer_widened(finding: Finding) -> str:
    return f"{_fault(finding)}\n  It is now kept in fp32, and {_after(finding)}."


def would_promote(name: str, finding: Finding, tree: ModelTree) -> str:
    cause, proof = _fault(finding, name), _after(finding)
    return observed_messages.would_promote(name, cause, proof, finding.modules, tree)


def would_do(what: str, finding: Finding) -> str:
    return f"{_fault(finding)}\n  {what}, and {_after(finding)}."


def not_healed(finding: Finding, tree: ModelTree | None = None) -> str:
    advice = _advice(finding, tree)
    return f"{_fault(finding)}\n  Healing is off, so nothing was changed. {advice}"


def advised(finding: Finding, tree: ModelTree | None = None) -> str:
    """For a finding whose repair is left to the user."""
    return f"{_fault(finding)}\n  {_advice(finding, tree)}"


def float8_not_audited(modules: Sequence[str]) -> str:
    names = ", ".join(name or "the top-level code" for name in modules[:_NAMED])
    more = f" and {len(modules) - _NAMED:,} more" if len(modules) > _NAMED else ""
    return (
        f"float8 is not audited, and it is used in {names}{more}.\n"
        "  The audit takes their results as they are, so an error in them will be missed.\n"
        "  To check them, compare a batch's loss and gradients with the unconverted model's."
    )


def _fault(finding: Finding, promoted: str = ROOT) -> str:
    origin, before = finding.origin, finding.before
    if finding.harm is Harm.BUFFER:
        return (
            f"the buffer {finding.victim} is too coarse in {_dtype(origin)} for its update\n"
            f"  Of the values that should have moved, {before:.0%} stood still."
        )
    it, its = "it", "its"
    if finding.shown_by not in (None, origin.module):
        it = finding.shown_by or "the top-level code"
        its = f"{it}'s"
    if finding.harm is Harm.CHOICE:
        harm = (
            f"Nothing became NaN, but {before:.0%} of the results of {its} {origin.op} are wrong."
        )
    elif finding.harm is Harm.GRADIENT:
        whose = finding.victim or "the top-level weights"
        harm = f"The gradient of {whose} is finite, but {before:.1%} off fp32."
    elif finding.harm is Harm.INNER_GRADIENT:
        harm = f"The gradient that autograd.grad returns is finite, but {before:.1%} off fp32."
    elif finding.harm is Harm.OVERFLOW:
        harm = "The model hides the infinity from the loss."
    elif math.isfinite(before):
        harm = f"Nothing became NaN, but what {it} hands on is {before:.1%} off fp32."
    else:
        harm = "It hands on an infinity, which the model hides from the loss."
    cause = describe_for(promoted, origin) if finding.shown_by is None else _cast(origin)
    return f"{cause}\n  {harm}"


def _cast(origin: Origin) -> str:
    rank = f" on rank {origin.rank}" if origin.rank is not None else ""
    where = f"at {origin.location}{rank}"
    return f"{_label(origin.module or ROOT)} loses too much in a cast to {_dtype(origin)} {where}"


def _dtype(origin: Origin) -> str:
    return DTYPE_NAMES[origin.dtype] if origin.dtype else "half"


def _after(finding: Finding) -> str:
    if finding.harm is Harm.CHOICE:
        return f"in a replay {finding.after:.0%} are wrong"
    if finding.harm is Harm.BUFFER:
        return f"in a replay {finding.after:.0%} stand still"
    return f"a replay is {finding.after:.2%} off"


def _advice(finding: Finding, tree: ModelTree | None) -> str:
    repairs = [exclude_setting(finding.modules, tree)] if finding.modules else []
    if finding.scale is not None:
        repairs.append(f"init_scale={finding.scale:.0f}")
    if finding.harm is Harm.BUFFER:
        repairs.insert(0, "keep the buffer in fp32, with .float() after the model is cast")
    return f"This brings it to {finding.after:.2%}: {', and '.join(repairs)}"


def _label(name: str) -> str:
    if name == ROOT:
        return "The top-level code"
    return f"module {name}" if name[0].isdigit() else name
