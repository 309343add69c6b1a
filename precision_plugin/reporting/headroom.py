"""What an audit found of the headroom, as a row of the log and as figures for a logger."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from precision_plugin.settings import DTYPE_NAMES

FP16_LIMIT = torch.finfo(torch.float16).max

_CLOSEST = 3
_MOST_UNFIT = 100
_LARGEST_FIGURE = 1e38
"""A logger keeps its figures in fp32."""


@dataclass(frozen=True)
class Headroom:
    step: int
    dtype: torch.dtype
    peaks: dict[str, float]
    """The largest magnitude in each module that computes in half, the largest first."""
    underflow: float | None
    """The share of the gradients' values that are zero only in half, if a backward was seen."""
    unfit: list[str]
    """The modules that have passed fp16's limit, and are not yet well below it again."""

    def metrics(self) -> dict[str, float]:
        peak = next(iter(self.peaks.values()))
        limits = {"headroom": torch.finfo(self.dtype).max}
        if self.dtype is torch.bfloat16:
            limits["fp16_headroom"] = FP16_LIMIT
        figures = {name: min(limit / peak, _LARGEST_FIGURE) for name, limit in limits.items()}
        if self.underflow is not None:
            figures["underflow"] = self.underflow
        return {f"precision/{name}": figure for name, figure in figures.items()}

    def row(self, before: "Headroom | None") -> dict[str, Any]:
        """The modules that do not fit fp16 may be many, so they are listed only as they change."""
        closest = islice(self.peaks.items(), _CLOSEST)
        row = {
            "type": "headroom",
            "step": self.step,
            "dtype": DTYPE_NAMES[self.dtype],
            "peaks": {name: float(f"{peak:.6g}") for name, peak in closest},
            "underflow": self.underflow and float(f"{self.underflow:.3g}"),
        }
        if self.dtype is torch.bfloat16:
            row["unfit_count"] = len(self.unfit)
            if before is None or set(self.unfit) != set(before.unfit):
                row["unfit"] = self.unfit[:_MOST_UNFIT]
        return row
