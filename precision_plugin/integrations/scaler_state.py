"""The loss scale in the form that `GradScaler` saves, so that checkpoints move both ways."""

from collections.abc import Mapping
from typing import Any

import torch

from precision_plugin.training.run import Runtime


def to_stock(runtime: Runtime) -> dict[str, Any]:
    scaled = runtime.regions.dtype == torch.float16
    return {
        "scale": runtime.run.scale.value if scaled else runtime.settings.init_scale,
        "growth_factor": runtime.settings.scale_factors[0],
        "backoff_factor": runtime.settings.scale_factors[1],
        "growth_interval": runtime.settings.growth_interval,
        "_growth_tracker": runtime.run.scale.good_steps,
    }


def from_stock(runtime: Runtime, state: Mapping[str, Any]) -> None:
    runtime.run.set_scale(state["scale"], state["_growth_tracker"])
