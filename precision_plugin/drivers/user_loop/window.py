"""The backwards of one optimizer step in a loop that the user owns."""

import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from precision_plugin.diagnosis.replay import MicroBatch, Outcome, Replay, scaled
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaultTracker
from precision_plugin.drivers.user_loop.call_healer import Call
from precision_plugin.drivers.user_loop.loss_graph import LossGraph
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.isolation.undo import chain_undo
from precision_plugin.numerics import gradients
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.reporting import messages
from precision_plugin.runtime.attempt import Attempt
from precision_plugin.runtime.auditor import AuditedPass, Conclusion
from precision_plugin.runtime.runtime import Runtime
from precision_plugin.runtime.triage import check_weights, triage

_LARGEST_NORM = 1e18
"""Past this, the squares in a norm overflow fp32."""


class Window(Attempt):
    """Checks and unscales the gradients after each backward, and redoes the calls if it can."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.undo_effects = runtime.isolation.capture_statistics()
        self.losses: list[float] = []
        self._plan = runtime.regions.plan
        self._redo: list[MicroBatch] | None = []
        """What would make the present gradients again, or None if nothing can."""
        self._whole = True
        """Whether that goes back to the first backward."""
        self._carried: gradients.Stash = []
        """The gradients that were there before it."""
        self._left: gradients.Fingerprint = []
        """The fingerprint of the gradients as the last backward left them."""
        self.sound = self._left
        """Their fingerprint when they were last known to be finite."""

    def known_finite(self, weights: Sequence[Tensor]) -> bool:
        return self.norm < _LARGEST_NORM and gradients.fingerprint(weights) == self.sound

    def backward(
        self, loss: Tensor, graph: LossGraph, faults: BackwardFaultTracker, args: Any, kwargs: Any
    ) -> None:
        """Add the unscaled gradients of `loss`, or set `drop`."""
        runtime, weights = self.runtime, self.runtime.unscaled_weights()
        plain = not args and kwargs.keys() <= {"retain_graph"} and loss.numel() == 1
        # DDP averages once for each backward, so calls that share one cannot be redone apart.
        complete = graph.complete and (runtime.ranks.size == 1 or len(graph.calls) == 1)
        audited = [call for call in graph.calls if call.audit is not None]
        untouched, none_healed, redoable, auditable = runtime.ranks.everywhere(
            [
                gradients.fingerprint(weights) == self._left,
                not runtime.promotions.provisional,
                plain and complete,
                plain and bool(audited),
            ]
        )
        if not untouched:  # a replay could not make these gradients again, so keep a copy
            self._carried, self._redo, self._whole = gradients.copy(weights), [], not self.losses
        gradients.multiply(weights, runtime.run.scale.value)

        surrogate = None
        if plain and graph.outputs and (redoable or auditable or faults.is_tracking):
            surrogate = SurrogateLoss(graph, runtime.autocast, runtime.state.backpropagator(True))
        if surrogate is not None and redoable and self._redo is not None:
            self._redo += [surrogate.micro_batch(call, for_real=True) for call in graph.calls]
        else:
            self._redo = None

        can_replay = runtime.gradients_survive_replays or self._redo is not None
        audit = self._take_audit(audited, auditable and none_healed and can_replay)
        with closing(audit) if audit else nullcontext():
            outcome = self._backpropagate(loss, surrogate, audit, args, kwargs)
            if audit is not None and surrogate is not None:
                outcome = self._conclude_audit(audit, surrogate.micro_batch(audited[0]), outcome)
        self.note(outcome)
        self.losses.append(outcome.loss)
        if self.drop is None and not none_healed:
            self.drop = self._check_weights()
        if self.drop is None and not outcome.ok:
            self.drop = self._triage(graph, surrogate, faults, outcome)
        if self.drop is None:
            gradients.multiply(weights, 1 / runtime.run.scale.value)
            self._left = self.sound = gradients.fingerprint(weights)
        else:
            runtime.state.discard_gradients()

    def measure(self, max_norm: float | None) -> tuple[float, float | Tensor]:
        """Call at the step. Return the gradients' norm, and the factor that clips them."""
        runtime, ranks, weights = self.runtime, self.runtime.ranks, self.runtime.state.visible()
        self.loss, self.batches = sum(self.losses), self._redo if self._whole else None
        known = self.known_finite(runtime.unscaled_weights())
        known = known and not (weights and runtime.outside_optimizers())  # they are in our norm
        if ranks.all(known) and (max_norm is None or ranks.size == 1):
            # Not from the norm that we have: an edit through `.data` would have gone unseen.
            return self.norm, gradients.clip_factor_on_device(weights, max_norm)
        _, norm = gradients.read(ranks, (), weights)
        if self.drop is None and not math.isfinite(norm):
            self.drop = DroppedStep("skip", messages.EDITED_GRADIENTS)
        return norm, gradients.clip_factor(norm, max_norm)

    def _take_audit(self, calls: list[Call], wanted: bool) -> AuditedPass | None:
        """One backward serves the audit of one call, the first. The others wait a step."""
        audits = [call.audit for call in calls if call.audit is not None]
        for call in calls:
            call.audit = None
        for audit in audits[wanted:]:
            self.runtime.auditor.postpone(audit)
        return audits[0] if wanted else None

    def _conclude_audit(self, audit: AuditedPass, batch: MicroBatch, outcome: Outcome) -> Outcome:
        """If the gradients cannot be made again, a cure counts from the next backward."""
        runtime, scale = self.runtime, self.runtime.run.scale.value
        if not outcome.ok:
            runtime.auditor.postpone(audit)
            return outcome
        replay = runtime.replay([batch], self.undo, self._measured)
        conclusion = runtime.auditor.conclude(audit, replay, backward=True)
        lost = conclusion is Conclusion.REPLAYED and not runtime.gradients_survive_replays
        if self._redo is not None and (lost or conclusion is Conclusion.CURED):
            now = runtime.isolation.capture_everything()
            try:
                return self._replay(self._redo).attempt(runtime.run.scale.value)
            finally:
                now.restore()
        rise = runtime.run.scale.value / scale
        gradients.multiply(runtime.unscaled_weights(), rise)
        return Outcome(outcome.loss, outcome.norm * rise)

    def _replay(self, batches: list[MicroBatch]) -> Replay:
        replay = self.runtime.replay(batches, self.undo, self._measured)
        return replace(replay, carried=self._carried)

    def _backpropagate(
        self,
        loss: Tensor,
        surrogate: SurrogateLoss | None,
        audit: AuditedPass | None,
        args: Any,
        kwargs: Any,
    ) -> Outcome:
        runtime, scale = self.runtime, self.runtime.run.scale.value

        def work() -> Outcome:
            with (
                surrogate.noting(loss, scale) if surrogate else nullcontext(),
                audit.watching(scale) if audit else nullcontext(),
            ):
                runtime.state.backpropagator(False)(scaled(loss, scale), *args, **kwargs)
            return Outcome(*gradients.read(runtime.ranks, [loss.detach().sum()], self._measured()))

        outcome = self.run(work)
        if outcome.error is not None:
            # A checkpoint cannot recompute a forward whose dtypes a later call has changed.
            same_plan = runtime.ranks.all(runtime.regions.plan == self._plan)
            if str(outcome.error).startswith("torch.utils.checkpoint: ") and not same_plan:
                self.drop = DroppedStep("skip", messages.PROMOTED_TOO_LATE)
            outcome.loss = gradients.read(runtime.ranks, [loss.detach().sum()])[0]
        return outcome

    def _measured(self) -> list[gradients.HasGradient]:
        state = self.runtime.state
        return [*state.measured(), *(self.runtime.outside_optimizers() if state.visible() else ())]

    def _check_weights(self) -> DroppedStep | None:
        """A call has been healed. Announce that, unless it was the weights that had blown up."""
        runtime = self.runtime
        batches = [each.from_any_state() for each in self._redo or ()]
        drop = check_weights(runtime, runtime.replay(batches, chain_undo()) if batches else None)
        if drop is None:
            runtime.promotions.confirm()
        return drop

    def _triage(
        self,
        graph: LossGraph,
        surrogate: SurrogateLoss | None,
        faults: BackwardFaultTracker,
        outcome: Outcome,
    ) -> DroppedStep | None:
        """Return why the step is lost, or None if a redo has put good gradients in place."""
        runtime, ranks = self.runtime, self.runtime.ranks
        now = runtime.isolation.capture_everything()
        try:
            self.undo()
            unhealed = next((call for call in graph.calls if call.drop is not None), None)
            if unhealed is not None and len(self.losses) == len(graph.calls) == 1:
                self.undo_rng = unhealed.undo_rng
            damage = runtime.drops.find_nonfinite_state(ranks)
            if drop := damage or ranks.first(unhealed and unhealed.drop):
                return drop
            if not math.isfinite(outcome.loss) and outcome.error is None:
                unseen = ranks.all(not graph.outputs)
                cause = messages.NO_CALL_SEEN if unseen else messages.IN_USER_CODE.format("loss")
                return DroppedStep("skip", cause)
            usable = surrogate is not None and all(map(surrogate.is_usable, surrogate.calls))
            if self._redo is None or not ranks.all(usable):
                alike = len(set(ranks.gather(surrogate and len(surrogate.calls)))) == 1
                return faults.diagnose(outcome, surrogate if alike else None, self.undo)
            replay = self._replay(self._redo)
            verdict = triage(
                runtime, replay, outcome, sequel=lambda _: ", and the batch was redone"
            )
            if isinstance(verdict, DroppedStep):
                return verdict
            self.note(verdict)
            return None
        finally:
            now.restore()
