"""The audit of one backward, in a loop that the user owns."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.diagnosis.replay import MicroBatch, Replay
from precision_plugin.drivers.user_loop.call_healer import Call
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.ranks import Ranks
from precision_plugin.runtime.auditor import AuditedPass, Auditor, Conclusion


class _Watched(NamedTuple):
    audit: AuditedPass
    measurement: Measurement
    batch: MicroBatch


class BackwardAudit:
    """Goes on with a call's audit in its backward, and keeps the figures until the ranks meet."""

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self.watched: _Watched | None = None

    @contextmanager
    def watching(
        self, calls: list[Call], surrogate: SurrogateLoss | None, scale: float
    ) -> Iterator[None]:
        """One backward serves the audit of one call, the first. The others wait a step."""
        audits = {call: call.audit for call in calls if call.audit is not None}
        chosen = next(iter(audits)) if surrogate is not None and self.watched is None else None
        for call, audit in audits.items():
            call.audit = None
            if call is not chosen:
                self._auditor.postpone(audit)
        if chosen is None or surrogate is None:
            yield
            return
        with closing(audit := audits[chosen]):
            try:
                with audit.watching(scale):
                    yield
            finally:
                self.watched = _Watched(audit, audit.measurement(), surrogate.micro_batch(chosen))

    def has_suspect(self, ranks: Ranks) -> bool:
        assert self.watched is not None
        return self._auditor.needs_replays(self.watched.audit, self.watched.measurement, ranks)

    def settle(self, replay: Replay) -> Conclusion:
        assert self.watched is not None
        return self._auditor.settle(self.watched.audit, self.watched.measurement, replay, True)

    def postpone(self) -> None:
        if self.watched is not None:
            self._auditor.postpone(self.watched.audit)
