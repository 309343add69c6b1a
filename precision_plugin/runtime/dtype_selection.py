"""The dtype of a run: chosen once for the devices that the model is on, and explained once."""

from collections.abc import Sequence
from typing import Any

import torch

from precision_plugin.hardware.probe import examine
from precision_plugin.hardware.rules import decide
from precision_plugin.ranks import Ranks
from precision_plugin.reporting.incidents import logger
from precision_plugin.settings import DTYPE_NAMES, Settings


class DtypeSelection:
    """The dtype that every rank's devices can run, with the reasons for it."""

    def __init__(self, settings: Settings, devices: Sequence[torch.device], ranks: Ranks) -> None:
        own = examine(devices, test=settings.dtype is None)
        facts = [each for described in ranks.gather(own) for each in described]
        self._decision = decide(facts, settings.dtype, settings.preferred)
        self._settings = settings
        self.devices = list(devices)
        self.dtype = self._decision.dtype
        self.hardware = sorted({each.summary() for each in facts})

    def report(self) -> dict[str, Any]:
        decision = self._decision
        return {
            "dtype": DTYPE_NAMES[self.dtype],
            "hardware": self.hardware,
            "reasons": decision.reasons,
            "warnings": decision.warnings,
        }

    def announce(self) -> None:
        logger.info(
            "Computing in %s on %s, with %s%s.\n  %s",
            DTYPE_NAMES[self.dtype],
            " and ".join(self.hardware),
            self._settings.changes() or "the default settings",
            f" (from {self._settings.source})" if self._settings.source else "",
            "\n  ".join(self._decision.reasons),
        )
        for warning in self._decision.warnings:
            logger.warning("%s", warning)

    def announce_change(self, dtype: torch.dtype, hardware: Sequence[str]) -> None:
        """On resuming, say how this differs from the run that was saved."""
        if (dtype, list(hardware)) == (self.dtype, self.hardware):
            return
        then, now = DTYPE_NAMES[dtype], DTYPE_NAMES[self.dtype]
        sequel = ""
        if then != now:
            scale = "starts afresh" if now == "fp16" else "is not needed"
            sequel = f"\n  Promotions are kept, and the loss scale {scale}."
            sequel += f' To go on as before: dtype="{then}"'
        logger.warning(
            "This run was saved in %s on %s, and resumes in %s on %s.%s",
            *(then, " and ".join(hardware), now, " and ".join(self.hardware), sequel),
        )
