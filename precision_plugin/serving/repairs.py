"""Repair a served call: first what is not finite, and then what the audit finds.

    it is finite with some modules in fp32     promote them, and redo the call
    it raised, and nothing helps               raise the user's own exception
    it is not finite, and nothing helps        return it as it was, naming the cause

All of this runs while no other thread is in the model.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from precision_plugin.auditing import cures
from precision_plugin.auditing.findings import AuditVerdict
from precision_plugin.auditing.half_buffers import widen_buffers
from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.replays import may_come_from_watching, rerun
from precision_plugin.auditing.suspects import Harm, find_suspects
from precision_plugin.auditing.trials import Trials
from precision_plugin.base import error_kinds
from precision_plugin.base.ranks import ALONE
from precision_plugin.diagnosis.search import NoRepair, Why, find_repair, is_the_users_own
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.origin import Origin
from precision_plugin.replay.replay import InputsChanged, Outcome, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.reporting import audit_messages, messages, serving_messages
from precision_plugin.reporting.incidents import Action, logger
from precision_plugin.serving.call import ServedCall, tensors_of
from precision_plugin.serving.weights import non_finite_weights
from precision_plugin.settings import Settings

Record = Callable[[Action, str, Origin | None], None]


class _Unhealed(Exception):
    """No promotion was proven, or healing is off."""

    def __init__(self, cause: str, origin: Origin | None = None, in_fp32_too: bool = False) -> None:
        self.cause, self.origin, self.in_fp32_too = cause, origin, in_fp32_too


class Repairer:
    """Each method leaves in `call.output` what the user is to be given."""

    def __init__(
        self,
        precision: Precision,
        isolation: Isolation,
        settings: Settings,
        record: Record,
        failsafe: Failsafe,
    ) -> None:
        self._failsafe = failsafe
        self._precision, self._isolation = precision, isolation
        self._settings, self._record = settings, record
        self._said: set[Hashable] = set()

    def heal(self, call: ServedCall, failed: Outcome, is_stale: bool) -> bool:
        """Return whether the call was redone. `is_stale` says that the plan has changed since."""
        regions, plan, output = self._precision.regions, self._precision.regions.plan, call.output
        if self._failsafe.has_given_up(Means.REPLAY):
            if failed.error is not None:
                raise failed.error
            return False
        as_it_failed = self._capture(call)
        replay = call.replay(self._isolation)
        try:
            try:
                blamed = self._promote(replay, replay.attempt(None) if is_stale else failed)
            except _Unhealed as unhealed:
                if call.masks or not unhealed.in_fp32_too:
                    raise
                # It may be the -inf of a mask. Is the output sound apart from that?
                call.masks = True
                regions.apply(plan)
                if failed.error is None and call.measure(list(tensors_of(output))).ok:
                    as_it_failed()
                    call.output = output
                    call.kind.note_masks(call.inputs)
                    return False
                blamed = self._promote(replay, failed)
                call.kind.note_masks(call.inputs)
        except BaseException as error:
            regions.apply(plan)
            if error_kinds.is_fatal(error):
                raise
            as_it_failed()
            call.output = output
            if not (isinstance(error, Exception) and error_kinds.is_survivable(error)):
                raise
            if not isinstance(error, _Unhealed):
                self._failsafe.note_failure(Means.REPLAY, error)
            elif failed.error is None or error.origin is not None:
                text = serving_messages.not_healed(error.cause, raised=failed.error is not None)
                self._record("skip", text, error.origin)
        else:
            self._failsafe.note_success(Means.REPLAY)
            self._announce(blamed)
            return True
        if failed.error is not None:
            raise failed.error
        return False

    def audit(self, call: ServedCall, seen: Measurement | None) -> None:
        """If the first run was not `seen` by a shadow, a replay is."""
        if seen is not None:
            self._report_gaps(seen)
            if not find_suspects(seen):
                return
        if not call.inputs.can_be_restored:
            call.kind.study_next()
            return
        output = call.output
        as_it_ended = self._capture(call)
        search = partial(self._search, call.replay(self._isolation, for_audit=True), seen)
        try:
            verdict = self._failsafe.attempt(Means.AUDIT, search)
        except InputsChanged:
            verdict = None
        finally:
            as_it_ended()
            call.output = output
        if verdict is None:
            return
        if not self._settings.heal:
            for finding in verdict.findings:
                self._say_once(finding.origin.module, serving_messages.not_cured(finding))
        elif verdict.findings:
            self._cure(call, verdict)

    def redo_unwatched(self, call: ServedCall, failed: Outcome) -> Outcome:
        """Return the outcome that stands for a call which raised while it was audited."""
        assert failed.error is not None
        precision, watched = self._precision, call.replay(self._isolation, for_audit=True)
        if not may_come_from_watching(failed.error, watched, precision.dtype, scale=None):
            return failed
        as_it_failed = self._capture(call)
        outcome = call.replay(self._isolation).attempt(None)
        if outcome.error is None:
            self._failsafe.note_failure(Means.AUDIT, failed.error)
            return outcome
        if error_kinds.is_out_of_memory(outcome.error):
            raise outcome.error  # stock does not fit either
        as_it_failed()
        return failed

    def _capture(self, call: ServedCall) -> Undo:
        """Return what puts the model and the arguments as the first run left them."""
        return chain_undo(call.inputs.capture(), self._isolation.capture_everything().restore)

    def _promote(self, replay: Replay, outcome: Outcome) -> dict[str, Origin]:
        """Promote until a redo is finite, since one fault can hide another."""
        regions, blamed = self._precision.regions, dict[str, Origin]()
        try:
            if outcome.error is not None and is_the_users_own(replay, regions, None, outcome):
                raise _Unhealed("")
            while not outcome.ok:
                if outcome.error is not None and error_kinds.is_out_of_memory(outcome.error):
                    raise self._unhealed(NoRepair(Why.OUT_OF_MEMORY))
                found = find_repair(replay, regions, None, outcome)
                if isinstance(found, NoRepair):
                    raise self._unhealed(found)
                if not self._settings.heal:
                    name, origin = next(iter(found.blamed.items()))
                    cause = messages.not_healed(found, self._precision.tree)
                    raise _Unhealed(cause, replace(origin, module=name))
                blamed |= found.blamed
                regions.apply(found.plan)
                outcome = replay.attempt(None, same_draws=True)
        except InputsChanged:
            raise _Unhealed(messages.INPUTS_CHANGED) from None
        return blamed

    def _unhealed(self, found: NoRepair) -> _Unhealed:
        in_fp32_too = found.why in (Why.FAILS_IN_FP32, Why.FAILS_AROUND_HALF_ONLY)
        weights = (
            non_finite_weights(self._precision.tree) if found.origin and found.origin.field else []
        )
        cause = serving_messages.no_repair(found, self._isolation.missed, weights)
        return _Unhealed(cause, found.origin, in_fp32_too)

    def _announce(self, blamed: dict[str, Origin]) -> None:
        tree, scopes = self._precision.tree, self._precision.regions.plan
        missed = self._isolation.missed
        for name, origin in blamed.items():
            text = messages.promoted(name, origin, ", and the call was redone", tree, scopes[name])
            text += messages.not_put_back(missed) if missed else ""
            self._record("promote", text, replace(origin, module=name))

    def _search(self, replay: Replay, seen: Measurement | None) -> AuditVerdict:
        regions, again = self._precision.regions, partial(rerun, replay)
        if seen is None:
            trial = Trials(again, regions, ALONE, budget=None).run(regions.plan, None, ())
            seen = replace(trial.measurement, result_is_finite=trial.is_finite and not trial.error)
            self._report_gaps(seen)
        verdict = cures.search(seen, again, regions)
        if verdict.unsettled is not None:
            self._failsafe.note_failure(Means.AUDIT, verdict.unsettled)
        return verdict

    def _cure(self, call: ServedCall, verdict: AuditVerdict) -> None:
        self._precision.regions.apply(verdict.plan)
        for finding in verdict.findings:
            for name in finding.modules:
                origin = replace(finding.origin, module=name)
                self._record(
                    "promote", audit_messages.promoted(name, finding, self._precision.tree), origin
                )
            if finding.harm is Harm.BUFFER:
                self._record("upcast", audit_messages.buffer_widened(finding), finding.origin)
        call.kind.study_next()
        redone = call.replay(self._isolation).attempt(None, same_draws=True)
        widen_buffers(self._precision.tree, verdict.buffers)  # a redo would put the half ones back
        if not redone.ok:
            self.heal(call, redone, is_stale=False)

    def _report_gaps(self, seen: Measurement) -> None:
        if seen.float8_modules:
            self._say_once("float8", audit_messages.float8_not_audited(seen.float8_modules))
        if seen.failure is not None:
            self._failsafe.note_failure(Means.AUDIT, seen.failure)

    def _say_once(self, topic: Hashable, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", text, extra={"own": True})
