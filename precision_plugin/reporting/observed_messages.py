"""What a run with `observe=True` says: the same causes, and what would have been done."""

import json
from collections.abc import Mapping, Sequence

from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.numerics.regions import Plan, Scope
from precision_plugin.reporting.exclude_rules import exclude_rules, exclude_setting
from precision_plugin.reporting.summary import counted, tally
from precision_plugin.settings import Settings

SKIP = "A protected run would have skipped the step."
ROLL_BACK = "A protected run would have rolled back."
ROLL_BACK_INSTEAD = "A protected run would have rolled back, in place of this step's promotions."
RESTORE = "A protected run would have put back those statistics."
WIDEN_BUFFER = "A protected run would have kept it in fp32"
CONSEQUENCE = "That follows from an earlier incident, which a protected run would have dealt with."
AFTER_A_ROLLBACK = (
    "The run diverged. Any module that was named after that may only have met the damaged weights, "
    "which no exclusion mends."
)
NOTHING_MORE_TO_SEE = "No more can be learned from this run until the weights are finite again."

_NOT_IN_FORCE = {"exclude": (), "plan": None, "checkpoint_dir": None}


def begins(settings: Settings) -> str:
    text = "Observing only. Nothing will be changed, so this run is not protected from NaN."
    if idle := [name for name, unset in _NOT_IN_FORCE.items() if getattr(settings, name) != unset]:
        text += f"\n  With observe=True, nothing is done for {' or '.join(idle)}."
    if settings.checkpoint_dir is not None:
        text += " No checkpoint will be written there."
    return text


def would_promote(
    name: str, cause: str, proof: str, together: Sequence[str], tree: ModelTree
) -> str:
    """`together` names the promotions that the `proof` had in force, with `name` among them."""
    subject = "the top-level code" if name == ROOT else f"module {name}"
    rules = [each for each in together if each != ROOT]
    advice = f"\n  To start that way: {exclude_setting(rules, tree)}" if rules else ""
    return f"{cause}\n  A protected run would have run {subject} in fp32, and {proof}.{advice}"


def would_raise_scale(scale: float) -> str:
    return f"A protected run would have raised the loss scale to {scale:,.10g}"


def would_upcast(count: int) -> str:
    return (
        f"{count:,} trainable weights are in half precision, where an optimizer's small updates "
        "are lost.\n  A protected run would have kept them in fp32, or with extra bits."
    )


def needs_a_plan(plan: Plan) -> bool:
    """`exclude` has no rule for the top-level code, and overrides no cast of the model's own."""
    return ROOT in plan or not {Scope.FORCED, Scope.HALF}.isdisjoint(plan.values())


def plan_advice(path: object | None) -> str:
    lack = "Not all of that can be said with exclude."
    if path is None:
        return f"{lack} guard.save_plan(path) writes it whole, for the plan setting."
    return f"{lack} To start with it whole: plan={json.dumps(str(path), ensure_ascii=False)}"


def failed_steps(count: int) -> str:
    return f"Beside any overflows of the loss scale, {counted(count, 'step')} met NaN or infinity."


def summary(
    steps: int,
    counts: Mapping[str, int],
    given: list[str],
    promoted: list[str],
    anchored: Mapping[str, str],
) -> str:
    seen = f"Observed {counted(steps, 'step')}, and changed nothing."
    if not (found := tally(counts)):
        return f"{seen} No fault was found."
    lines = [f"{seen} Counting each cause once, a protected run would have had {found}."]
    if any(name != ROOT for name in promoted):
        rules = json.dumps(exclude_rules(given, promoted, anchored), ensure_ascii=False)
        lines.append(f"To have the modules at fault in fp32 from the start: exclude={rules}")
    return "\n  ".join([*lines, "To have such faults mended as they come, remove observe=True."])
