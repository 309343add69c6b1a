"""The dtype of a run: chosen once for the devices that the model is on, and explained once."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import Ranks
from precision_plugin.hardware.probe import examine
from precision_plugin.hardware.rules import decide, has_half
from precision_plugin.numerics import masters
from precision_plugin.reporting.incidents import logger
from precision_plugin.settings import DTYPE_NAMES, Settings

_TO_PROBE = 'dtype="probe" picks a half type, where the hardware has one.'


def half_dtype_of(tree: ModelTree) -> torch.dtype | None:
    """Return the half dtype that weights are or were loaded in. Those that train come first."""
    trained = [
        dtype
        for module in tree.names
        for key, dtype in masters.loaded_dtypes(module).items()
        if key in module._parameters
    ]
    weights = [weight for module in tree.names for weight in module.parameters(recurse=False)]
    present = [each.dtype for each in sorted(weights, key=lambda weight: not weight.requires_grad)]
    found = [*tree.wrappers.gathered_dtypes, *trained, *present]
    return next((each for each in found if each in masters.HALF), None)


@functools.cache
def warn_once(warning: str) -> None:
    """What is known against a device holds for the process, however many guards that has."""
    logger.warning("%s", warning)


class DtypeSelection:
    """The dtype that every rank's devices can run, with the reasons for it."""

    def __init__(
        self,
        settings: Settings,
        devices: Sequence[torch.device],
        ranks: Ranks,
        weights: torch.dtype | None = None,
    ) -> None:
        """Under a framework that has no mixed precision, the dtype of any half `weights` counts."""
        requested = settings.dtype
        if settings.follows_autocast:
            requested = None if settings.as_found else settings.preferred
        if settings.as_found:
            requested = requested or weights or torch.float32
        own = examine(devices, test=requested is None)
        facts = [each for described in ranks.gather(own) for each in described]
        self._facts, self.devices, self.weights = facts, list(devices), weights
        self.hardware = sorted({each.summary() for each in facts})
        self._decide(settings, requested)

    def follow_autocast(self, settings: Settings) -> None:
        """The user's own autocast has been seen, and its dtype is now `preferred`."""
        self._decide(settings, settings.preferred)

    def _decide(self, settings: Settings, requested: torch.dtype | None) -> None:
        self._decision = decide(self._facts, requested, settings.preferred)
        self._settings, self.dtype = settings, self._decision.dtype
        self._name = "fp64" if settings.preferred == torch.float64 else DTYPE_NAMES[self.dtype]
        self._announced = False
        if settings.as_found or settings.follows_autocast:
            self._decision = replace(self._decision, reasons=[self._why_as_found()])
        is_frameworks_fp32 = settings.as_found and not settings.follows_autocast
        self._forgoes_half = is_frameworks_fp32 and self._name == "fp32" and has_half(self._facts)

    def _why_as_found(self) -> str:
        if not self._settings.as_found:
            return f"The loop's autocast is {self._name}."
        if self.dtype != torch.float32:
            return f"The model has {self._name} weights."
        if self._settings.follows_autocast:
            return "The loop has no autocast."
        advice = f" {_TO_PROBE}" if self._name == "fp32" else ""
        return f"The framework is set to {self._name}.{advice}"

    def report(self) -> dict[str, Any]:
        decision = self._decision
        return {
            "dtype": DTYPE_NAMES[self.dtype],
            "hardware": self.hardware,
            "reasons": decision.reasons,
            "warnings": decision.warnings,
        }

    def announce(self) -> None:
        if self._announced:
            return
        self._announced = True
        logger.log(
            logging.WARNING if self._forgoes_half else logging.INFO,
            "Computing in %s on %s, with %s%s.\n  %s",
            self._name,
            " and ".join(self.hardware),
            self._settings.changes() or "the default settings",
            f" (from {self._settings.source})" if self._settings.source else "",
            "\n  ".join(self._decision.reasons),
        )
        for warning in self._decision.warnings:
            warn_once(warning)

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
