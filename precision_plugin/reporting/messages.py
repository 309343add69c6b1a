"""What each diagnosis says to someone who has just lost a run: the cause, and what to do."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.diagnosis.search import NoRepair, Repair, Why
from precision_plugin.numerics.regions import Scope
from precision_plugin.replay.origin import Kind, Origin
from precision_plugin.reporting.exclude_rules import exclude_setting
from precision_plugin.settings import DTYPE_NAMES

NOT_REPRODUCED = (
    "the fault did not come back when the batch was replayed, so nothing can be proven.\n"
    "  Look for state outside the model, such as a global or an iterator, or a hardware fault."
)
INPUTS_CHANGED = (
    "the result is not finite, and an input was changed in place, so a replay would prove "
    "nothing.\n  Inputs that need no gradient are copied from now on."
)
IN_USER_CODE = (
    "the {} is not finite, and no model call is at fault.\n"
    "  If that comes back, and the labels are sound, the code between the calls is diagnosed."
)
NO_CALL_SEEN = (
    "the loss is not finite, and no model call was seen, so there is nothing to replay.\n"
    "  A compiled function hides the calls in it: compile the model in its place. Or call the\n"
    "  model under the guard's autocast, or pass the function to guard.step(loss_fn, batch)."
)
BAD_INPUT = (
    "It was already non-finite when the model got it. Look at the data, or at what made it.\n"
    "  If that is a frozen model in half precision, such as a VAE: precision_plugin.protect(vae)"
)
UNFIT_FOR_OTHER_RANKS = (
    "a model call was healed on one rank, but its output does not fit in the half dtype that the "
    "other ranks expect. All ranks have the promotion from the next step on."
)
LATER_EVALUATION = "the loss or a gradient was not finite when the optimizer called its closure."
MID_UPDATE = "{}\n  The optimizer was in the middle of its update."
BACKWARD_FAULT = "the loss is finite but a gradient is not. The next steps look for the cause."
UNDIAGNOSED = "the result is not finite, and no replay could be made to find the cause."
GRADIENTS_SET_BY_HAND = (
    "a gradient is not finite, and came from no backward that could be replayed."
)
PROMOTED_TOO_LATE = "its gradients were computed before the promotion."
EDITED_GRADIENTS = "a gradient became non-finite between the backward and the step."


def describe(origin: Origin) -> str:
    """Say what happened where."""
    rank = f" on rank {origin.rank}" if origin.rank is not None else ""
    if origin.field is not None:
        return f"{origin.field} holds NaN or infinity{rank}"
    dtype = DTYPE_NAMES.get(origin.dtype, str(origin.dtype)) if origin.dtype else ""
    op = origin.op or "an op"
    what = {
        Kind.RAISED: f"raised {origin.message!r}",
        Kind.OVERFLOW: f"overflowed {dtype} in {op}",
        Kind.INEXACT: f"is inexact in {dtype}",
        Kind.UNSEEN: "got a non-finite value from a custom kernel, or from outside the batch",
    }.get(origin.kind, f"made a non-finite {dtype} value in {op}")
    size = ""
    if origin.magnitude is not None and origin.dtype is not None:
        limit = torch.finfo(origin.dtype).max
        size = f"\n  ({_figure(origin.magnitude)} in fp32; the limit is {_figure(limit)})"
    location = f" at {origin.location}" if origin.location else ""
    return f"{_label(origin.module)} {what}{size}{location}{rank}"


def describe_for(name: str, origin: Origin) -> str:
    """Say what led to the promotion of `name`. A fault in the top-level code is put under it."""
    if not _arose_around(name, origin):
        return describe(origin)
    what = describe(origin).removeprefix(_label(ROOT))
    return f"{_label(name)} is not sound in half precision: the code that uses it{what}"


def promoted(
    name: str, origin: Origin, sequel: str, tree: ModelTree, scope: Scope = Scope.OWN
) -> str:
    cause = describe_for(name, origin)
    origin = replace(origin, module=name) if _arose_around(name, origin) else origin
    if scope is Scope.FORCED:
        return (
            f"{cause}\n  {_subject(name, origin)} now runs in fp32, with its own casts to half "
            f"overridden{sequel}.\n  To start that way, remove them: `exclude` does not."
        )
    return f"{cause}\n  {_now_in_fp32(name, origin, sequel, tree)}"


def not_put_back(names: Sequence[str]) -> str:
    return (
        f"\n  The failed attempt also wrote {', '.join(names[:3])}, which could not be put back, "
        "so the replays began from that state. It is saved from now on."
    )


def rescaled(old: float, new: float, sequel: str) -> str:
    change = "It stays so for now" if new == old else f"It is now {new:,.10g}"
    return f"the gradients overflowed at loss scale {old:,.10g}. {change}{sequel}."


def harmless_loss(loss: float, cause: str | None) -> str:
    cause = cause or "A mean over nothing does this, as when every label of a batch is ignored."
    return (
        f"the loss is {loss}, but that does not reach its gradients. As in stock, it drops no step."
        f"\n  {cause}"
    )


def not_healed(repair: Repair, tree: ModelTree) -> str:
    cause = describe(next(iter(repair.blamed.values())))
    whole = ' ("" is the whole model)' if ROOT in repair.blamed else ""
    setting = exclude_setting(repair.blamed, tree)
    return f"{cause}\n  Healing is off. This makes it finite: {setting}{whole}"


def no_repair(finding: NoRepair, missed: Sequence[str] = ()) -> str:
    """`missed` names what the failed attempt wrote, and a replay could not put back."""
    if finding.why is Why.CANNOT_RUN_AGAIN:
        return f"the result is not finite, and a replay raised {headline(finding.error)}"
    if finding.origin is None and finding.why is not Why.OUT_OF_MEMORY:
        return NOT_REPRODUCED + (not_put_back(missed) if missed else "")
    cause = describe(finding.origin) if finding.origin else "the result is not finite"
    if finding.origin and finding.origin.kind is Kind.INPUT:
        rows = ",".join(map(str, finding.origin.rows))
        return f"{cause}\n  {BAD_INPUT}" + (f"\n  The first such rows: {rows}" if rows else "")
    if missed:
        return f"{cause}\n  No promotion helped.{not_put_back(missed)}"
    reason = {
        Why.FAILS_AROUND_HALF_ONLY: "It also fails with all in fp32 that has an fp32 kernel.",
        Why.OUT_OF_MEMORY: "A replay ran out of memory, so no repair was proven. Try `exclude`.",
        Why.FAILS_IN_FP32: "It fails in fp32 too, so the cause is the data or the model.",
        Why.HALF_ONLY: "It cannot be promoted: some of it stays in half, or has no fp32 kernel.",
        Why.TF32: 'It is finite only with TF32 off: torch.set_float32_matmul_precision("highest").',
    }
    return f"{cause}\n  {reason[finding.why]}"


def headline(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _arose_around(name: str, origin: Origin) -> bool:
    return name != ROOT and origin.module == ROOT and origin.field is None


def _now_in_fp32(name: str, origin: Origin, sequel: str, tree: ModelTree) -> str:
    advice = f"\n  To start that way: {exclude_setting([name], tree)}" if name != ROOT else ""
    return f"{_subject(name, origin)} now runs in fp32{sequel}.{advice}"


def _subject(name: str, origin: Origin) -> str:
    return "It" if name == origin.module else _label(name)


def _label(name: str | None) -> str:
    if not name:
        return "The top-level code"
    return f"module {name}" if name[0].isdigit() else name


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"
