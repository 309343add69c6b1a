"""The loss scale in the form that `GradScaler` saves, so that checkpoints move both ways."""

from collections.abc import Mapping
from typing import Any

import torch

from precision_plugin.rollback.guard_state import read_stock_scaler
from precision_plugin.training.run import Run


def to_stock(run: Run) -> dict[str, Any]:
    scaled = run.regions.dtype == torch.float16
    return {
        "scale": run.counters.scale.value if scaled else run.settings.init_scale,
        "growth_factor": run.settings.scale_factors[0],
        "backoff_factor": run.settings.scale_factors[1],
        "growth_interval": run.settings.growth_interval,
        "_growth_tracker": run.counters.scale.good_steps,
    }


def from_stock(run: Run, state: Mapping[str, Any]) -> None:
    run.counters.set_scale(*read_stock_scaler(state))
