"""A bad gradient under a finite loss that cannot be computed again.

The first time, nothing tells a scale overflow from a backward fault, so the scale backs off as in
stock AMP. For the next few steps the gradient of each model output is kept, which makes the calls
replayable. If the fault returns it is then diagnosed, and a needless back-off is undone.
"""

from itertools import compress

from precision_plugin.diagnosis.replay import InputsChanged, Outcome
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.isolation.undo import Undo, chain_undo
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.reporting import messages
from precision_plugin.runtime.runtime import Runtime
from precision_plugin.runtime.triage import triage

_STEPS_TRACKED = 8


class BackwardFaultTracker:
    """Tells a scale overflow from a fault in the backward, over a few steps."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._tracks_until = 0
        self._scale_at_start: LossScale | None = None
        """The scale before the present run of dropped steps."""
        self._scale_is_not_the_cause = False

    @property
    def is_tracking(self) -> bool:
        return self.runtime.run.step < self._tracks_until

    def note_applied(self) -> None:
        self._scale_at_start, self._scale_is_not_the_cause = None, False

    def diagnose(
        self, failed: Outcome, surrogate: SurrogateLoss | None, rewind: Undo
    ) -> DroppedStep:
        """The step is lost in any case. Say why, and repair what can be repaired for the next."""
        was_tracking, self._tracks_until = (
            self.is_tracking,
            self.runtime.run.step + 1 + _STEPS_TRACKED,
        )
        try:
            verdict = None if surrogate is None else self._replay_calls(surrogate, rewind, failed)
        except InputsChanged:
            verdict = None
        if verdict is not None:
            return verdict
        if failed.error is not None and was_tracking:
            raise failed.error
        lower = self.runtime.run.scale.lower_values()
        if lower and failed.error is None and not self._scale_is_not_the_cause:
            before = self.runtime.run.scale
            self.runtime.run.set_scale(lower[0])
            self._scale_at_start = self._scale_at_start or before
            text = messages.rescaled(before.value, lower[0], ", and the step was dropped")
            return DroppedStep("rescale", text)
        self._undo_back_off()
        return DroppedStep("skip", messages.BACKWARD_FAULT)

    def _replay_calls(
        self, surrogate: SurrogateLoss, rewind: Undo, failed: Outcome
    ) -> DroppedStep | None:
        """Return None if everything is finite at the lowest scale."""
        runtime = self.runtime
        # A call's output gradients are unsound if the fault lies further on: in a later call, or
        # else in the user's code.
        usable = runtime.ranks.everywhere(list(map(surrogate.is_usable, surrogate.calls)))
        sound = list(compress(surrogate.calls, usable))
        replay = runtime.replay(
            [surrogate.micro_batch(call) for call in sound],
            chain_undo(rewind, surrogate.leaves.clear),
            lambda: [*runtime.state.measured(), *surrogate.leaves],
        )
        at_floor = failed if failed.error else replay.attempt(runtime.run.scale.floor)
        if not at_floor.ok:
            self._undo_back_off()
            verdict = triage(runtime, replay, at_floor, sequel=lambda _: "")
            if isinstance(verdict, DroppedStep):
                return verdict
            self.note_applied()
            return DroppedStep("skip", messages.PROMOTED_TOO_LATE)
        if not runtime.ranks.all(not surrogate.fails_in_users_code):
            self._undo_back_off()
            return DroppedStep("skip", messages.IN_USER_CODE.format("gradient"))
        self._scale_is_not_the_cause = False
        return None

    def _undo_back_off(self) -> None:
        if self._scale_at_start is not None:
            self.runtime.run.restore_scale(self._scale_at_start)
        self._scale_is_not_the_cause = True
