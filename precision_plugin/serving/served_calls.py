"""A server's use of the `CallChecker` and the `Healer`. There is no step to fall back on, so:

it is finite with some modules in fp32     promote them, redo the call, and audit it
it raised, and nothing helps               raise the user's own exception
it is not finite, and nothing helps        return it as it was, naming the cause
"""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from precision_plugin.auditing.call_stack import is_compiled
from precision_plugin.auditing.half_buffers import widen_buffers
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.calls.call import Call, CallKind, Checked
from precision_plugin.calls.checker import CallChecker
from precision_plugin.healing.auditor import Auditor
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.healing.healer import Healed, Healer, Promotion, Unhealed
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import promoted_in
from precision_plugin.policy.precision import Precision
from precision_plugin.replay import generators
from precision_plugin.replay.origin import Origin
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import InputsChanged, Replay
from precision_plugin.replay.save_point import Isolation, SavePoint
from precision_plugin.reporting import messages, serving_messages
from precision_plugin.reporting.incidents import Action, IncidentLog, logger
from precision_plugin.serving.weights import non_finite_weights
from precision_plugin.serving.writes import DrawDetector, WriteDetector
from precision_plugin.settings import Settings

_OUR_FAILURE = Unhealed("")
"""`Failsafe` has said why."""


class ServedLog:
    """Tells the user of each change. An incident's step is the number of its call."""

    scale = LossScale()

    def __init__(self, log: IncidentLog, precision: Precision, names_rules: bool) -> None:
        """Without `names_rules`, no message suggests an `exclude`."""
        self._log, self._precision, self._names_rules = log, precision, names_rules
        self.calls = 0
        self._buffers_to_widen: list[str] = []

    def record(self, action: Action, text: str, origin: Origin | None) -> None:
        text = text if self._names_rules else serving_messages.without_exclude(text)
        self._log.record(self.calls - 1, action, text, origin)

    def announce(self, promotions: Iterable[Promotion], ranks: Ranks = ALONE) -> None:
        for promotion in promotions:
            self.record("promote", *promotion)

    def widen_buffer(self, name: str, promotion: Promotion) -> None:
        self._buffers_to_widen.append(name)
        self.record("upcast", *promotion)

    def note_call_ends(self) -> None:
        widen_buffers(self._precision.tree, self._buffers_to_widen)
        self._buffers_to_widen = []

    def note_plan(self) -> None:
        self._log.note_promoted(self.calls - 1, promoted_in(self._precision.plan))

    def warn(self, text: str, ranks: Ranks) -> None:
        logger.warning("%s", text, extra={"own": True})

    def share(self) -> None:
        """Each rank serves by itself."""

    def raise_scale(self, value: float, text: str, origin: Origin) -> None:
        raise NotImplementedError("A call with no backward has no loss scale.")


class ServedCalls:
    """All but `run_beside_others` must be called while no other thread is in the model."""

    def __init__(
        self, precision: Precision, settings: Settings, log: ServedLog, failsafe: Failsafe
    ) -> None:
        self._precision, self._log, self._failsafe = precision, log, failsafe
        self._isolation = isolation = Isolation(precision.tree)
        isolation.may_rewind = self._may_rewind
        self._healer = Healer(lambda: precision.regions, settings.heal, settings.observe)
        self._auditor = Auditor(precision, self._healer, failsafe, log, enabled=settings.audit)
        self.checker = CallChecker(precision, isolation, self._auditor, failsafe)
        self._kind_in_hand = CallKind()

    def forget(self) -> None:
        """The model has other parts than it had."""
        self._isolation.rescan()
        self.checker.forget()

    def run_beside_others(self, call: Call) -> Checked[Unhealed]:
        """For a kind that is known to write nothing. If it fails, call `heal`."""
        return self.checker.run_unsaved(call)

    def run(self, call: Call) -> Any:
        """Make a call with a save point."""
        self._kind_in_hand = call.kind
        return self._conclude(call, self.checker.run(call, self._heal))

    def run_audited(self, call: Call, compiled_by: nn.Module | None) -> Any:
        """Also learn what calls of its kind write, and whether they draw random numbers."""
        kind, tree = call.kind, self._precision.tree
        self._kind_in_hand, is_first = kind, kind.schedule.last is None
        modules = tree.subtree(call.module if compiled_by is None else compiled_by)
        is_eager = not (kind.schedule.runs_compiled_code or is_compiled(modules))
        writes = WriteDetector(self._isolation.modules_in(call.module))
        draws = DrawDetector(tree.devices, can_watch_ops=self._auditor.is_on and is_eager)

        def learn(point: SavePoint) -> None:
            kind.draws |= draws.saw_a_draw()
            if not (point.learn_writes() or writes.saw_a_write()):
                return
            if is_first:  # it often fills a cache or installs hooks, which later ones do not
                kind.schedule.retry()
            else:
                kind.writes_state = True

        with draws.watching():
            checked = self.checker.run(
                call, self._heal, kind.calls, compiled_by=compiled_by, after_first_run=learn
            )
        return self._conclude(call, checked)

    def heal(self, call: Call, checked: Checked[Unhealed], is_stale: bool) -> Any:
        """`is_stale` says that another thread has changed the plan since the call was made."""
        self._kind_in_hand = call.kind
        self.checker.heal(call, checked, partial(self._heal, is_stale=is_stale))
        return self._conclude(call, checked)

    def _conclude(self, call: Call, checked: Checked[Unhealed]) -> Any:
        if call.healed:
            self.checker.audit_again(call, checked, self._heal)
        call.kind.writes_state |= bool(self._isolation.missed)
        self._isolation.missed = []
        self._log.note_call_ends()
        error, fault = checked.outcome.error, checked.fault
        if fault is not None and fault.cause and (error is None or fault.origin is not None):
            text = serving_messages.not_healed(self._cause_of(fault), raised=error is not None)
            self._log.record("skip", text, fault.origin)
        if error is not None:
            raise error
        return checked.output

    def _heal(self, replay: Replay, failed: Outcome, is_stale: bool = False) -> Outcome | Unhealed:
        def heal() -> Healed | Unhealed:
            try:
                return self._healer.heal(replay, replay.attempt(None) if is_stale else failed)
            except InputsChanged:
                return Unhealed(messages.INPUTS_CHANGED)

        found = self._failsafe.attempt(Means.REPLAY, heal) or _OUR_FAILURE
        if isinstance(found, Unhealed):
            return found
        self._log.announce(self._healer.describe(found, replay, ", and the call was redone"))
        return found.outcome

    def _cause_of(self, fault: Unhealed) -> str:
        field = fault.origin and fault.origin.field
        if field and field in non_finite_weights(self._precision.tree):
            return serving_messages.non_finite_weights([field])
        return fault.cause

    def _may_rewind(self, generator: str) -> bool:
        """Another thread that draws from a generator would be given the same numbers twice.

        Only for torch's can we see whose the draws are.
        """
        is_the_calls = generators.is_torchs(generator) and self._kind_in_hand.draws
        return is_the_calls or threading.active_count() == 1
