"""Diagnose bad gradients when the loss is the user's own code, and cannot be computed again.

The gradient of each model output makes the calls replayable. Keeping it has a cost, so it is kept
only while a diagnosis is likely: while the loss scale is suspect, and for a few steps after a fault
that came unforeseen. That first step is lost with no diagnosis.
"""

from collections.abc import Sequence
from itertools import compress

from precision_plugin.drivers.user_loop.backwards import Redo
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.healing.failsafe import Means
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import InputsChanged
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.counters import Counters
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.triage import Triage

_STEPS_EXPECTED = 8


class BackwardFaults:
    """Says when to keep the gradients of the outputs, and replays the calls from them."""

    def __init__(self, counters: Counters, triage: Triage) -> None:
        self._counters, self._triage, self._ranks = counters, triage, triage.state.ranks
        self._expected_until = 0

    @property
    def is_expected(self) -> bool:
        """Whether a fault is expected, so that no check should be put off."""
        scale = self._counters.scale
        has_fallen = scale.is_dynamic and scale.is_suspect and not scale.good_steps
        return has_fallen or self._counters.step < self._expected_until

    @property
    def wants_gradients(self) -> bool:
        """A scale that has yet to work may also overflow behind a loss that is NaN but harmless."""
        scale = self._counters.scale
        return self.is_expected or (scale.is_dynamic and (scale.is_suspect or not scale.good_steps))

    def diagnose(self, failed: Outcome, surrogate: SurrogateLoss | None, redo: Redo) -> DroppedStep:
        """The step is lost in any case. Say why, and repair what can be repaired for the next."""
        counters = self._counters
        was_expected, self._expected_until = self.is_expected, counters.step + 1 + _STEPS_EXPECTED
        if surrogate is not None and (verdict := self._replay_calls(surrogate, redo, failed)):
            return verdict
        if failed.error is not None and was_expected:
            raise failed.error
        if failed.error is None and counters.scale.can_fall:
            return OVERFLOW
        if surrogate is not None and not self._ranks.all(surrogate.is_usable()):
            return DroppedStep("skip", messages.IN_USER_CODE.format("gradient"))
        return DroppedStep("skip", messages.BACKWARD_FAULT)

    def may_be_the_scale(self, surrogates: Sequence[SurrogateLoss | None]) -> bool:
        """Whether a scale that has yet to work may be the cause, with nothing to show it."""
        scale = self._counters.scale
        if scale.is_suspect or scale.good_steps:
            return False
        known = all(each is not None and each.is_known_unscaled for each in surrogates)
        return not self._ranks.all(known)

    def is_only_the_scale(self, surrogates: Sequence[SurrogateLoss | None], redo: Redo) -> bool:
        """Whether the gradients of a loss that is not finite would be sound at a lower scale."""
        scale = self._counters.scale
        if scale.value <= scale.floor:
            return False
        usable = [x for x in surrogates if x and x.is_usable() and not x.fails_in_users_code]
        calls = [len(each.calls) for each in usable] if len(usable) == len(surrogates) else None
        if any(each is None or each != calls for each in self._ranks.gather(calls)):
            return False

        def probe() -> bool:
            replays = (redo.of_surrogate(each, each.calls) for each in usable)
            try:
                return all(replay.probe(scale.floor).gradients_ok for replay in replays)
            except InputsChanged:
                return False

        return bool(self._triage.failsafe.attempt(Means.REPLAY, probe))

    def _replay_calls(
        self, surrogate: SurrogateLoss, redo: Redo, failed: Outcome
    ) -> DroppedStep | None:
        """Return None if that shows nothing."""
        counters, scale = self._counters, self._counters.scale
        # A call's output gradients are unsound if the fault lies further on: in a later call, or
        # else in the user's code.
        usable = self._ranks.everywhere(list(map(surrogate.is_usable, surrogate.calls)))
        verdict: Outcome | DroppedStep | None = None
        if any(usable) or failed.error is not None:
            replay = redo.of_surrogate(surrogate, compress(surrogate.calls, usable))
            verdict = self._triage.judge(replay, failed, sequel=lambda _: "")
        if isinstance(verdict, Outcome):
            return DroppedStep("skip", messages.PROMOTED_TOO_LATE)
        if verdict is not None and (verdict.origin or verdict.action == "rollback"):
            return verdict
        if not self._ranks.all(not surrogate.fails_in_users_code):
            counters.replace_scale(scale)
            counters.undo_fall_of_scale()
            return DroppedStep("skip", messages.IN_USER_CODE.format("gradient"))
        if verdict is not None and verdict.is_overflow and all(usable):
            self._expected_until = 0
            return verdict
        counters.replace_scale(
            scale
        )  # a replay of some of the calls proves nothing about the scale
        return None
