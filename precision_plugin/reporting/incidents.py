"""What was done to a run. `IncidentLog` is all that the rest of the library sees of it."""

import logging
import os
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import process_rank
from precision_plugin.replay.origin import Origin
from precision_plugin.reporting import observed_messages
from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.reporting.batches import MicroBatches
from precision_plugin.reporting.exclude_rules import anchored_rules
from precision_plugin.reporting.folding import Repeats, cause_of
from precision_plugin.reporting.headroom import Headroom
from precision_plugin.reporting.listeners import Listeners
from precision_plugin.reporting.run_folder import RunFolder
from precision_plugin.settings import Settings

logger = logging.getLogger("precision_plugin")

Action = Literal[
    "upcast", "rescale", "promote", "skip", "rollback", "restore", "warning", "failure"
]

_KEPT = 10_000


def speak_for(rank: int) -> None:
    """All ranks know the same, so only the first speaks. `extra={"own": True}` is for the rest."""
    logger.removeFilter(_is_own)
    if rank > 0:
        logger.addFilter(_is_own)


def _is_own(record: logging.LogRecord) -> bool:
    return hasattr(record, "own")


@dataclass(frozen=True)
class Incident:
    """One thing that was done to a run, as `Guard.incidents` lists it."""

    step: int
    """How many steps had been run before this one."""
    action: Action
    module: str | None
    op: str | None
    location: str | None
    """The user's source line, as "file.py:123"."""
    message: str
    observed: bool = False
    """Whether the run has `observe=True`, so that this only would have been done."""


Listener = Callable[[Incident], object]


class IncidentLog:
    """Incidents may come at any time: an upcast precedes `open`, and evaluation follows `close`."""

    headroom: Headroom | None = None

    def __init__(self) -> None:
        self.is_observing = False
        self.listeners: Listeners[Incident] = Listeners()
        self._has_begun = False
        self._observed_causes: set[Hashable] = set()
        self.incidents: deque[Incident] = deque(maxlen=_KEPT)
        self.counts: Counter[str] = Counter()
        self.is_open = False
        self._repeats = Repeats()
        self._folder = RunFolder(self.counts)

    def open(
        self,
        settings: Settings,
        default_dir: str | None,
        choice: dict[str, Any],
        rank: int,
        tree: ModelTree | None = None,
        has_logger: bool = True,
    ) -> None:
        """Begin a stretch of training. `default_dir` is the framework's own run folder."""
        if settings.observe and not self._has_begun:
            logger.warning("%s", observed_messages.begins(settings))
        self.is_open = self._has_begun = True
        rules = anchored_rules(tree) if tree else {}
        self._folder.start(settings, default_dir, choice, rank, rules, has_logger)
        # Plain loops seldom close. This runs when the log is collected, or else at exit.
        weakref.finalize(self, self._folder.abandon, os.getpid())

    def listen(self, function: Listener) -> None:
        """Before training begins, it is also told of what was done in making the guard."""
        self.listeners.add(function, missed=[] if self._has_begun else list(self.incidents))

    def note_step(self, step: int, loss: float, scale: float, grad_norm: float) -> None:
        self._folder.add_step(step, loss, scale, grad_norm)

    def note_headroom(self, headroom: Headroom) -> None:
        self.headroom = headroom
        self._folder.add_headroom(headroom)

    def keep_batch(self, step: int, micro_batches: MicroBatches) -> None:
        if not self.is_observing:
            self._folder.add_batch(step, micro_batches)

    def note_failed_step(self, step: int) -> None:
        """An observed step has met NaN or infinity, other than in an overflow of the scale."""
        self._folder.add_failed_step(step)

    def add_to_summary(self, text: str) -> None:
        if text not in self._folder.closing_notes:
            self._folder.closing_notes.append(text)

    def note_promoted(self, step: int, promoted: list[str]) -> None:
        """After a load or a rollback, so that a run which is never closed still ends right."""
        self._folder.set_promoted(step, promoted)

    def note_given_up(self, step: int, text: str) -> None:
        """Say that a means of protection has ended, now and again in the summary."""
        logger.warning("step %d: %s", step, text)
        self._folder.closing_notes.append(text)

    def resume(
        self, step: int, counts: Mapping[str, int], promoted: list[str], lr_factor: float
    ) -> None:
        """Go on from a saved state."""
        self.counts.clear()
        self.counts.update(counts)
        self.note_promoted(step, promoted)
        if lr_factor != 1:
            logger.warning("%s lr_backoff=1 would end that.", messages.backed_off(lr_factor))

    def close(self, step: int, promoted: list[str]) -> None:
        self.is_open = False
        self._folder.end(step, promoted)

    def record(
        self, step: int, action: Action, text: str, origin: Origin | None = None, own: bool = False
    ) -> None:
        """`own` says that the other ranks know nothing of it, so this one must speak."""
        if action == "upcast":  # which can come before there is a guard to say who speaks
            speak_for(process_rank() or 0)
        where = (origin.module, origin.op, origin.location) if origin else (None, None, None)
        mark = " (observed)" if self.is_observing else ""
        incident = Incident(step, action, *where, f"step {step}{mark}: {text}", self.is_observing)
        row = {"type": "incident", **asdict(incident), "field": origin and origin.field}
        if not self.is_observing:
            del row["observed"]
        elif cause_of(row) in self._observed_causes:  # nothing mends it, so it would never end
            return
        else:
            self._observed_causes.add(cause_of(row))
        self.incidents.append(incident)
        self.counts[action] += 1
        self.listeners.note(incident)
        if (message := self._repeats.fold(row)) is not None:
            # A healthy fp16 run overflows its scale now and then.
            level = logging.INFO if action == "rescale" else logging.WARNING
            logger.log(level, "%s", message, extra={"own": True} if own else {})
        self._folder.add_incident(row)


def metrics(log: IncidentLog, loss_scale: float, lr_factor: float) -> dict[str, float]:
    """Return what a framework's logger is given."""
    names = {
        "rescale": "rescales",
        "promote": "promotions",
        "skip": "skips",
        "rollback": "rollbacks",
        "warning": "warnings",
    }
    counts = {f"precision/{name}": float(log.counts[action]) for action, name in names.items()}
    figures = {"precision/loss_scale": loss_scale, "precision/lr_factor": lr_factor, **counts}
    return figures | (log.headroom.metrics() if log.headroom else {})
