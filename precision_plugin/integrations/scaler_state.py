"""The loss scale in the form that `GradScaler` saves, so that checkpoints move both ways."""

from collections.abc import Mapping
from typing import Any

import torch

from precision_plugin.numerics.loss_scale import FACTOR
from precision_plugin.stepping.supervisor import Supervisor


def to_stock(run: Supervisor) -> dict[str, Any]:
    scaled = run.regions.dtype == torch.float16
    return {
        "scale": run.scale.value if scaled else run.settings.init_scale,
        "growth_factor": FACTOR,
        "backoff_factor": 1 / FACTOR,
        "growth_interval": run.settings.growth_interval,
        "_growth_tracker": run.scale.good_steps,
    }


def from_stock(run: Supervisor, state: Mapping[str, Any]) -> None:
    run.scale = run.scale.at(state["scale"], state["_growth_tracker"])
