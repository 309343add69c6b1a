"""What stock Lightning does or is about to do, where we must do likewise or make way."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from precision_plugin.base.parallel import is_a
from precision_plugin.base.patches import Patches
from precision_plugin.integrations.lightning import compat
from precision_plugin.numerics.device_memory import STAYS, Placement
from precision_plugin.policy import validation
from precision_plugin.training.run import Run


def step_as_stock(
    run: Run, optimizer: Optimizer, kwargs: Mapping[str, Any], closure: Callable[[], Any]
) -> Any:
    """Pass the closure on, except in fp16, where stock runs it first and passes none.

    Stock fails there with an optimizer that needs one. Our gradients are unscaled by the time that
    the closure returns, so such an optimizer can have it.
    """
    if run.precision.dtype != torch.float16 or validation.needs_closure(optimizer):
        return optimizer.step(closure=closure, **kwargs)
    closure()
    return optimizer.step(**kwargs)


def cache_of_stock(trainer: Any) -> bool:
    """Ask the plugin that ours stands in for. It has one context for training and evaluation."""
    stock = compat.namespace_of(trainer).from_trainer("plugins.MixedPrecision")
    with stock("bf16-mixed", "cpu").forward_context():
        return torch.is_autocast_cache_enabled()


def placement_under(strategy: Any | None) -> Placement:
    if strategy is None or _is_about_to_spawn(strategy):
        return STAYS
    shards = strategy.world_size if is_a(strategy, "ModelParallelStrategy") else 1
    return Placement(strategy.root_device, shards)


def _is_about_to_spawn(strategy: Any) -> bool:
    """The main process must not ask the GPU anything, or it could no longer fork."""
    spawns = is_a(strategy.launcher, "_MultiProcessingLauncher")
    return spawns and not torch.distributed.is_initialized()


def suspend_during_lr_find(run: Run, trainer: Any, patches: Patches) -> None:
    """A sweep can start in any hook. It shows by the callback that records its losses."""

    def is_sweeping() -> bool:
        return any(is_a(callback, "_LRCallback") for callback in trainer.callbacks)

    patches.set(run.rollback, "is_suspended", is_sweeping)
