"""What to do about an attempt that was not finite. Every entry point comes here.

    weights or optimizer state are non-finite         roll back
    only gradients are, and a lower scale is finite   rescale, and redo the batch
    a snapshot does far better, on two batches        roll back
    it is finite with some modules in fp32            promote them, and redo the batch
    nothing helps                                     skip, naming the cause

A new scale or promotion is kept only once the redo has come out finite.
"""

from collections.abc import Callable
from dataclasses import replace

from precision_plugin.diagnosis import symptoms
from precision_plugin.diagnosis.origin import Kind, Origin
from precision_plugin.diagnosis.replay import InputsChanged, Outcome, Replay
from precision_plugin.diagnosis.search import NoRepair, Repair, Why, find_repair
from precision_plugin.model import ROOT
from precision_plugin.numerics.regions import Scope
from precision_plugin.recovery.divergence import margins_needed
from precision_plugin.reporting import messages
from precision_plugin.stepping.supervisor import Supervisor
from precision_plugin.stepping.verdict import Drop


def _batch_redone(outcome: Outcome) -> str:
    return f", and the batch was redone: loss {outcome.loss:.4g}"


def triage(
    run: Supervisor,
    replay: Replay,
    failed: Outcome,
    *,
    backward: bool = True,
    sequel: Callable[[Outcome], str] = _batch_redone,
) -> Outcome | Drop:
    """Return the finite outcome of a redo, whose gradients are in place, or why there is none.

    An exception that no promotion cures is the user's own, and is raised again.
    """
    replay.rewind()  # the attempt itself may have put a NaN in a running statistic
    if (poison := run.find_poison(replay.ranks)) is not None:
        return poison
    alone = replay.ranks.size < run.ranks.size
    if not alone:
        run.share_promotions()
    plan, scale = run.regions.plan, run.scale
    blamed: dict[str, Origin] = {}
    verdict = None
    try:
        verdict = _redo(run, replay, failed, backward, blamed)
    except InputsChanged:
        verdict = Drop("skip", messages.INPUTS_CHANGED)
    finally:
        if not isinstance(verdict, Outcome):
            run.scale = scale
            run.regions.apply(plan)
    if blamed or isinstance(verdict, Drop):
        run.log.keep_batch(run.step, [batch.inputs.fields for batch in replay.batches])
    if isinstance(verdict, Outcome):
        for name, origin in blamed.items():
            text = messages.promoted(name, origin, sequel(verdict))
            run.log.record(run.step, "promote", text, replace(origin, module=name))
            run.unshared += [(text, replace(origin, module=name))] if alone else []
        if run.scale.value != scale.value:
            text = messages.rescaled(scale.value, run.scale.value, sequel(verdict))
            run.log.record(run.step, "rescale", text)
    return verdict


def _redo(
    run: Supervisor, replay: Replay, outcome: Outcome, backward: bool, blamed: dict[str, Origin]
) -> Outcome | Drop:
    """Each round lowers the scale or promotes more, since one fault can hide another."""

    def attempt(scale: float) -> Outcome:
        return replay.attempt(scale if backward else None, same_draws=bool(blamed))

    while not outcome.ok:
        if outcome.forward_ok and (lower := _highest_finite(run.scale.lower_values(), attempt)):
            run.scale = run.scale.at(lower[0])
            return lower[1]
        if outcome.error is not None and symptoms.is_out_of_memory(outcome.error):
            origin = next(iter(blamed.values()), None)
            return _skip(NoRepair(Why.OUT_OF_MEMORY, origin))
        # A forward fault is searched without the backward, which is quicker and smaller.
        needs_backward = backward and (outcome.forward_ok or outcome.error is not None)
        finding = find_repair(replay, run.regions, run.scale.floor if needs_backward else None)
        if backward and not blamed and _may_be_weights(finding) and has_exploded(run, replay):
            return Drop("rollback", messages.EXPLODED)
        if isinstance(finding, NoRepair):
            if outcome.error is not None and not _was_only_a_nan(outcome.error, finding):
                raise outcome.error
            return _skip(finding)
        if not run.settings.heal:
            name, origin = next(iter(finding.blamed.items()))
            return Drop("skip", messages.not_healed(finding), replace(origin, module=name))
        blamed |= finding.blamed
        run.regions.apply(finding.plan)
        outcome = attempt(run.scale.value)
    return outcome


def _highest_finite(
    scales: list[float], attempt: Callable[[float], Outcome]
) -> tuple[float, Outcome] | None:
    """Search descending scales, and end with the gradients of the best one in place.

    One or two halvings are nearly always enough. If not, the floor says whether any scale will
    do, and bisection finds the highest.
    """
    too_high, good = -1, len(scales)
    index, outcome = 0, Outcome()
    while good - too_high > 1:
        outcome = attempt(scales[index])
        too_high, good = (too_high, index) if outcome.ok else (index, good)
        if good < len(scales):
            index = (too_high + good) // 2
        else:
            index = 1 if index == 0 else len(scales) - 1
    if good == len(scales):
        return None
    outcome = outcome if outcome.ok else attempt(scales[good])
    return (scales[good], outcome) if outcome.ok else None


def has_exploded(run: Supervisor, replay: Replay) -> bool:
    """Exploded weights overflow half precision too, and promotions would only hide that."""
    if (examination := run.recourse.examination()) is None:
        return False
    replay.rewind()
    with run.regions.trying({**run.regions.plan, ROOT: Scope.TREE}):
        return bool(examination.by_replay(replay, margins_needed(lasted=1)))


def _may_be_weights(finding: Repair | NoRepair) -> bool:
    if isinstance(finding, Repair):
        return True
    return finding.origin is not None and finding.origin.field is None


def _was_only_a_nan(error: Exception, finding: NoRepair) -> bool:
    traced = finding.origin is not None and finding.origin.kind is not Kind.RAISED
    return traced and symptoms.rejects_nan(error)


def _skip(finding: NoRepair) -> Drop:
    in_fp32_too = finding.why is Why.FAILS_IN_FP32
    return Drop("skip", messages.no_repair(finding), finding.origin, in_fp32_too)
