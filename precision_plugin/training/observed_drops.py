"""Record the skips and rollbacks that an observed run would have had, and make none."""

from dataclasses import dataclass, field

from typing_extensions import override

from precision_plugin.base.ranks import Ranks
from precision_plugin.reporting import observed_messages as messages
from precision_plugin.reporting import restore_messages
from precision_plugin.reporting.incidents import Action
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.drops import DropHandler

_PARTINGS = ("upcast", "promote", "skip", "rollback")
"""After one of these, a protected run would no longer be in the state that this one is."""


@dataclass(frozen=True)
class ObservedDrops(DropHandler):
    """No budget is spent, so the run is never stopped."""

    _said: set[DroppedStep] = field(default_factory=set)
    """What has been reported as not finite, and stays so."""

    @override
    def find_nonfinite_state(self, ranks: Ranks) -> DroppedStep | None:
        """Running statistics stay spoilt here, which must not keep later faults from view."""
        drop = super().find_nonfinite_state(ranks)
        return None if drop is not None and drop.buffers and drop in self._said else drop

    @override
    def end_step(self, drop: DroppedStep) -> None:
        """Only a failure of the guard's own loses a step here."""
        self.note(drop)
        self.rollback.note_step_ends()
        self.counters.count_dropped(undone=True)

    @override
    def roll_back(self, drop: DroppedStep) -> None:
        self.note(drop)

    @override
    def roll_back_on_request(self) -> int:
        self.note(DroppedStep("rollback", restore_messages.ASKED_FOR, is_requested=True))
        good = self.rollback.snapshots.good
        return self.counters.step if good is None else good.step

    def note(self, drop: DroppedStep, sequel: str = messages.ROLL_BACK) -> None:
        """Call on all the ranks."""
        action: Action = drop.action
        if drop in self._said:
            return
        if drop.is_not_finite:
            self._said.add(drop)
            action, sequel = self._about_damage(drop)
        elif drop.action == "skip":
            sequel = messages.SKIP
        elif not drop.is_requested:  # the run goes on from here, and is not judged against the past
            self.rollback.accept(self.counters.step)
            self.log.add_to_summary(messages.AFTER_A_ROLLBACK)
        self.log.record(self.counters.step, action, f"{drop.cause}\n  {sequel}", drop.origin)
        self.state.ranks.sync()  # so that all know if a listener is waiting

    def _about_damage(self, drop: DroppedStep) -> tuple[Action, str]:
        ending = "" if drop.buffers else f"\n  {messages.NOTHING_MORE_TO_SEE}"
        if any(self.log.counts[each] for each in _PARTINGS):
            return "warning", messages.CONSEQUENCE + ending
        if drop.buffers:
            return "restore", messages.RESTORE
        return "rollback", messages.ROLL_BACK + ending
