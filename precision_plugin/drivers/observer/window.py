"""The backwards of one observed step: judged as a protected run's, and left as stock made them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from torch import Tensor
from typing_extensions import override

from precision_plugin.auditing.replays import keeping_real_run
from precision_plugin.base import error_kinds
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaults
from precision_plugin.drivers.user_loop.backwards import Unchecked
from precision_plugin.drivers.user_loop.calls import LoopCalls
from precision_plugin.drivers.user_loop.window import Window
from precision_plugin.drivers.user_loop.window_triage import WindowTriage, confirm_promotions
from precision_plugin.healing.failsafe import Means
from precision_plugin.healing.recurrence import Recurrence
from precision_plugin.numerics import norms
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import MicroBatch
from precision_plugin.reporting import messages, observed_messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.observed_drops import ObservedDrops
from precision_plugin.training.run import Run
from precision_plugin.training.step import Step
from precision_plugin.training.step_healer import Verdict
from precision_plugin.training.triage import UNDIAGNOSED


class ObservedWindows:
    """Makes each step's window, and has what they share."""

    def __init__(self, run: Run) -> None:
        self._run, self._recurrence = run, Recurrence()

    def __call__(self, calls: LoopCalls, faults: BackwardFaults) -> "ObservedWindow":
        return ObservedWindow(self._run, calls, faults, self._recurrence)


class ObservedWindow(Window):
    """Its own `drop` stays None. What a protected run would do is in `_protected`."""

    def __init__(
        self, run: Run, calls: LoopCalls, faults: BackwardFaults, recurrence: Recurrence
    ) -> None:
        super().__init__(run, calls, faults)
        assert isinstance(run.drops, ObservedDrops)
        self._drops, self._recurrence = run.drops, recurrence
        self._protected = Step(self.scale)
        self._withheld = run.precision.withheld
        """As it was before the calls that are still to be checked."""
        self._has_failed = False
        calls.checker.forget_let_through()

    @override
    def adopt_gradients(self, users_scale: float) -> None:
        run = self._run
        self.backwards, self._total, self._redo.batches = 1, math.nan, None
        self.scale, weights = users_scale, run.state.visible()
        self.norm = norms.read(run.ranks, (), weights)[1] / users_scale
        if math.isfinite(self.norm):
            self.gradients.note_finite(weights)
        elif users_scale == 1 and run.ranks.all(not self._calls.checker.has_let_one_through):
            skip = DroppedStep("skip", messages.GRADIENTS_SET_BY_HAND)
            self._drops.note(run.drops.find_nonfinite_state(run.ranks) or skip)

    def judge_step(self, is_fresh: bool, optimizer: Hashable) -> None:
        """Call before the update. `is_fresh` is as for `measure`."""
        run, self.loss = self._run, self._total
        self.batches = self._redo.batches if self._redo.is_whole_step else None
        drop = None
        if math.isfinite(self.norm) and not math.isfinite(self._norm_at_step(None, is_fresh)[0]):
            self.norm, drop = math.nan, DroppedStep("skip", messages.EDITED_GRADIENTS)
        elif math.isfinite(self.loss) and not self._protected.is_lost:
            evidence = partial(run.ledger.evidence, self.batches)
            step = run.counters.step
            drop = run.rollback.check_divergence(step, self.loss, self.norm, evidence, optimizer)
        if drop is not None:
            self._drops.note(drop)
        if self._has_failed:
            run.log.note_failed_step(run.counters.step)

    @override
    def _act_on(
        self, unchecked: Unchecked, outcome: Outcome, weights: list[Tensor], earlier: float
    ) -> None:
        if self.is_lost:
            return super()._act_on(unchecked, outcome, weights, earlier)
        self._run.recasts.before_update()  # stock may refuse such weights before it gets to one
        self._calls.is_failing = not outcome.gradients_ok
        if outcome.ok:
            self._calls.excuse(unchecked.calls)
            self._recurrence.note_success()
            self._protected.drop = None
        elif not self._protected.is_lost:
            self._look_into(unchecked, outcome)
        if outcome.error is not None:
            raise outcome.error
        self.gradients.unscale(weights)
        self.gradients.take_note(weights, are_finite=outcome.gradients_ok)
        return None

    def _look_into(self, unchecked: Unchecked, failed: Outcome) -> None:
        run = self._run
        if not run.ranks.all(not self._calls.checker.has_let_one_through):
            self._has_failed = True
            self._look_behind_calls(unchecked, failed)
            return
        triage = WindowTriage(run.triage, self._calls, self._faults, self._redo, unchecked, failed)
        if triage.needs_replays(self._protected):
            self._has_failed = True
            if not self._recurrence.note_failure():
                return
            said = run.log.counts.total()
            verdict = self._in_trial(unchecked, partial(triage.diagnose, self.backwards == 1))
            self._note(verdict or UNDIAGNOSED)
            self._recurrence.note_look(not run.ranks.all(run.log.counts.total() == said))
        elif self._protected.drop is not None:
            self._has_failed |= self._protected.is_lost
            self._note(self._protected.drop)

    def _look_behind_calls(self, unchecked: Unchecked, failed: Outcome) -> None:
        """A call's NaN has gone on. Only a tape shows what would have followed its repair."""
        run, loss_code, before = self._run, self._calls.loss_code, self._withheld
        if not run.ranks.all(run.precision.withheld == before):
            self._withheld = run.precision.withheld
            if (blow_up := confirm_promotions(self._redo, run.triage.step_healer)) is not None:
                run.precision.withheld = self._withheld = before
                run.promotions.note_plan()
                self._drops.note(blow_up, observed_messages.ROLL_BACK_INSTEAD)
                return
        if not (self._recurrence.note_failure() and run.ranks.all(loss_code.exists)):
            return
        if (replay := self._redo.of_tape(unchecked.tape)) is None:
            if loss_code.expects_a_fault:  # it was being recorded, and cannot be played
                self._recurrence.note_look(found_something_new=False)
            else:
                loss_code.expect_a_fault(may_be_data=True)
            return
        self._in_trial(unchecked, partial(run.triage.judge, replay, failed))
        self._recurrence.note_look(not run.ranks.all(run.precision.withheld == self._withheld))
        self._withheld = run.precision.withheld

    def _note(self, verdict: Verdict) -> None:
        """An outcome, or a step that is lost only to its promotion, has been announced already."""
        if isinstance(verdict, Outcome) or verdict.cause == messages.PROMOTED_TOO_LATE:
            return
        self._protected.drop = drop = self._drops.escalate(verdict)
        if not drop.is_overflow:
            self._drops.note(drop)

    def _in_trial(self, unchecked: Unchecked, diagnose: Callable[[], Verdict]) -> Verdict | None:
        """Return the verdict, or None if there is none. All that it took is then put back."""
        run, scale, remake = self._run, self._run.counters.scale, None
        if not run.state.gradients_survive_replays:
            remake = self._redo.on_all_ranks()
            usable = all(each is not None and each.is_usable() for each in unchecked.surrogates)
            if remake is None or not run.ranks.all(usable and self._redo.is_whole_step):
                return None
        calls = [
            MicroBatch(call.forward, call.inputs, call.restore_rng) for call in unchecked.calls
        ]
        verdict = None
        with keeping_real_run(self._redo.of(calls), with_gradients=remake is None):
            try:
                with run.precision.trial():
                    verdict = diagnose()
            except Exception as error:
                if not error_kinds.is_survivable(error):
                    raise
                if not error_kinds.may_be_precision(error):  # or it is the user's, and is to come
                    run.failsafe.note_failure(Means.REPLAY, error)
            finally:
                run.counters.replace_scale(scale)
                if remake is not None:
                    replace(remake).attempt(scale.value)
        return verdict
