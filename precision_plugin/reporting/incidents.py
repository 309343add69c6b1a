"""The record of what was done to a run."""

import logging
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from precision_plugin.diagnosis.origin import Origin
from precision_plugin.settings import Settings

logger = logging.getLogger("precision_plugin")

Action = Literal["upcast", "rescale", "promote", "skip", "rollback"]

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
    step: int
    """How many steps had been run before this one."""
    action: Action
    module: str | None
    op: str | None
    location: str | None
    """The user's source line, as "file.py:123"."""
    message: str


class IncidentLog:
    def __init__(self) -> None:
        self.incidents: deque[Incident] = deque(maxlen=_KEPT)
        self.counts: Counter[str] = Counter()

    is_open = False

    def open(
        self, settings: Settings, default_dir: str | None, choice: dict[str, Any], rank: int
    ) -> None:
        self.is_open = True

    def note_step(self, step: int, loss: float, scale: float, grad_norm: float) -> None:
        pass

    def keep_batch(self, step: int, micro_batches: list[list[tuple[str, Tensor]]]) -> None:
        pass

    def close(self, step: int, promoted: list[str]) -> None:
        self.is_open = False

    def record(self, step: int, action: Action, text: str, origin: Origin | None = None) -> None:
        where = (origin.module, origin.op, origin.location) if origin else (None, None, None)
        incident = Incident(step, action, *where, message=f"step {step}: {text}")
        self.incidents.append(incident)
        self.counts[action] += 1
        # A healthy fp16 run overflows its scale now and then.
        logger.log(logging.INFO if action == "rescale" else logging.WARNING, "%s", incident.message)


def figures(log: IncidentLog, loss_scale: float, lr_factor: float) -> dict[str, float]:
    """Return what a framework's logger is given."""
    names = {
        "rescale": "rescales",
        "promote": "promotions",
        "skip": "skips",
        "rollback": "rollbacks",
    }
    counts = {f"precision/{name}": float(log.counts[action]) for action, name in names.items()}
    return {"precision/loss_scale": loss_scale, "precision/lr_factor": lr_factor, **counts}
