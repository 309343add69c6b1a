"""Diagnose bad gradients when the loss is the user's own code, and cannot be computed again.

The gradient of each model output makes the calls replayable. Keeping it has a cost, so it is kept
only while a diagnosis is likely: while the loss scale is suspect, and for a few steps after a fault
that came unforeseen. That first step is lost with no diagnosis.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress

from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.healing.failsafe import Means
from precision_plugin.numerics.gradients import HasGradient
from precision_plugin.replay.replay import InputsChanged, Outcome, Replay
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.run import Runtime
from precision_plugin.training.triage import triage

_STEPS_TRACKED = 8


class BackwardFaultTracker:
    """Says when to keep the gradients of the outputs, and replays the calls from them."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._tracks_until = 0

    @property
    def is_tracking(self) -> bool:
        """Whether a fault is expected, so that no check should be put off."""
        scale = self.runtime.run.scale
        has_fallen = scale.is_dynamic and scale.is_suspect and not scale.good_steps
        return has_fallen or self.runtime.run.step < self._tracks_until

    @property
    def wants_gradients(self) -> bool:
        """A scale that has yet to work may also overflow behind a loss that is NaN but harmless."""
        scale = self.runtime.run.scale
        return self.is_tracking or (scale.is_dynamic and (scale.is_suspect or not scale.good_steps))

    def diagnose(
        self, failed: Outcome, surrogate: SurrogateLoss | None, rewind: Undo
    ) -> DroppedStep:
        """The step is lost in any case. Say why, and repair what can be repaired for the next."""
        run = self.runtime.run
        was_tracking, self._tracks_until = self.is_tracking, run.step + 1 + _STEPS_TRACKED
        if surrogate is not None and (verdict := self._replay_calls(surrogate, rewind, failed)):
            return verdict
        if failed.error is not None and was_tracking:
            raise failed.error
        if failed.error is None and run.scale.can_fall:
            return OVERFLOW
        if surrogate is not None and not self.runtime.ranks.all(surrogate.is_usable()):
            return DroppedStep("skip", messages.IN_USER_CODE.format("gradient"))
        return DroppedStep("skip", messages.BACKWARD_FAULT)

    def may_be_the_scale(self, surrogates: Sequence[SurrogateLoss | None]) -> bool:
        """Whether a scale that has yet to work may be the cause, with nothing to show it."""
        scale = self.runtime.run.scale
        if scale.is_suspect or scale.good_steps:
            return False
        known = all(each is not None and each.is_known_unscaled for each in surrogates)
        return not self.runtime.ranks.all(known)

    def is_only_the_scale(self, surrogates: Sequence[SurrogateLoss | None], rewind: Undo) -> bool:
        """Whether the gradients of a loss that is not finite would be sound at a lower scale."""
        runtime, scale = self.runtime, self.runtime.run.scale
        if scale.value <= scale.floor:
            return False
        usable = [x for x in surrogates if x and x.is_usable() and not x.fails_in_users_code]
        calls = [len(each.calls) for each in usable] if len(usable) == len(surrogates) else None
        if any(each is None or each != calls for each in runtime.ranks.gather(calls)):
            return False

        def probe() -> bool:
            replays = (self._replay(each, [True] * len(each.calls), rewind) for each in usable)
            try:
                return all(replay.probe(scale.floor).gradients_ok for replay in replays)
            except InputsChanged:
                return False

        return bool(runtime.failsafe.attempt(Means.REPLAY, probe))

    def _replay_calls(
        self, surrogate: SurrogateLoss, rewind: Undo, failed: Outcome
    ) -> DroppedStep | None:
        """Return None if that shows nothing."""
        runtime, run, scale = self.runtime, self.runtime.run, self.runtime.run.scale
        # A call's output gradients are unsound if the fault lies further on: in a later call, or
        # else in the user's code.
        usable = runtime.ranks.everywhere(list(map(surrogate.is_usable, surrogate.calls)))
        verdict: Outcome | DroppedStep | None = None
        if any(usable) or failed.error is not None:
            replay = self._replay(surrogate, usable, rewind)
            verdict = triage(runtime, replay, failed, sequel=lambda _: "")
        if isinstance(verdict, Outcome):
            return DroppedStep("skip", messages.PROMOTED_TOO_LATE)
        if verdict is not None and (verdict.origin or verdict.action == "rollback"):
            return verdict
        if not runtime.ranks.all(not surrogate.fails_in_users_code):
            run.replace_scale(scale.put_back(runtime.settings.init_scale))
            return DroppedStep("skip", messages.IN_USER_CODE.format("gradient"))
        if verdict is not None and verdict.is_overflow and all(usable):
            self._tracks_until = 0
            return verdict
        run.replace_scale(scale)  # a replay of some of the calls proves nothing about the scale
        return None

    def _replay(self, surrogate: SurrogateLoss, chosen: list[bool], rewind: Undo) -> Replay:
        return self.runtime.replay(
            [surrogate.micro_batch(call) for call in compress(surrogate.calls, chosen)],
            chain_undo(rewind, surrogate.leaves.clear),
            partial(_measured, self.runtime, surrogate),
        )


def _measured(runtime: Runtime, surrogate: SurrogateLoss) -> list[HasGradient]:
    return [*runtime.state.measured(), *surrogate.leaves]
