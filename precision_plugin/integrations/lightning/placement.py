"""Where a Lightning or Fabric strategy will put the model."""

from typing import Any

import torch

from precision_plugin.numerics.device_memory import STAYS, Placement
from precision_plugin.parallel import is_a


def placement_under(strategy: Any | None) -> Placement:
    if strategy is None or _is_about_to_spawn(strategy):
        return STAYS
    shards = strategy.world_size if is_a(strategy, "ModelParallelStrategy") else 1
    return Placement(strategy.root_device, shards)


def _is_about_to_spawn(strategy: Any) -> bool:
    """The main process must not ask the GPU anything, or it could no longer fork."""
    spawns = is_a(strategy.launcher, "_MultiProcessingLauncher")
    return spawns and not torch.distributed.is_initialized()
