"""A `transformers.Trainer` that cannot be healed trains as stock does, and is told so once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import TrainerCallback
from typing_extensions import override

from precision_plugin import config
from precision_plugin.errors import SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.accelerate.launcher import launch_block
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.numerics.finite import non_finite
from precision_plugin.reporting.incidents import IncidentLog, logger


class Obstacle(NamedTuple):
    """Why a run cannot be healed, and what to change."""

    reason: str
    can_skip: bool = False
    """Whether this process sees all the gradients before they are applied."""


def obstacle(trainer: Any, needed_names: Sequence[str]) -> Obstacle | None:
    optim = getattr(trainer.args.optim, "value", trainer.args.optim)
    if "lomo" in optim or "layerwise" in optim:
        return Obstacle(
            f"optim={optim} updates the weights during the backward, before the gradients can be "
            "checked. Use another optimizer."
        )
    try:
        compat.check(trainer.accelerator)
    except SettingsError as error:
        return Obstacle(str(error))
    if (getattr(trainer.model, "tp_size", None) or 1) > 1:
        return Obstacle("Tensor parallelism is not supported. Use DDP or FSDP2 alone.")
    if _uses_data_parallel(trainer):
        return Obstacle(
            "With several GPUs in one process the Trainer uses nn.DataParallel, whose replicas "
            "cannot be promoted. Launch with `accelerate launch train.py`, or set "
            "CUDA_VISIBLE_DEVICES=0.",
            can_skip=True,
        )
    for name in needed_names:
        if not hasattr(trainer, name):
            return Obstacle(f"This Trainer has no {name}. Upgrade precision-plugin.")
    return None


def _uses_data_parallel(trainer: Any) -> bool:
    flags = ("is_loaded_in_8bit", "is_loaded_in_4bit")
    return trainer.args.n_gpu > 1 and not any(getattr(trainer.model, f, False) for f in flags)


def leave_unprotected(trainer: Any, keywords: Mapping[str, Any], found: Obstacle) -> Guard:
    """Return a guard that holds no model, so that the rest of the script runs as it is."""
    accelerator = trainer.accelerator
    settings = replace(config.resolve(keywords, launch_block), dtype=torch.float32, plan=None)
    registry = ModelRegistry(settings, accelerator.device)
    missing = "This run is not protected"
    if found.can_skip:
        missing = "This run only skips steps whose gradients are not finite, and heals nothing"
        if accelerator.scaler is None or not accelerator.scaler.is_enabled():  # or it skips them
            trainer.add_callback(skipper := _Skipper(registry.runtime.log))
            registry.patches.on_close(trainer.pop_callback, skipper)
    logger.warning("%s.\n  %s", missing, found.reason)
    accelerator.guard = registry.guard
    return registry.guard


class _Skipper(TrainerCallback):
    """An optimizer passes over a weight that has no gradient."""

    def __init__(self, log: IncidentLog) -> None:
        self._log = log

    @override
    def on_pre_optimizer_step(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
        model: nn.Module = kwargs["model"]
        if non_finite({name: p.grad for name, p in model.named_parameters() if p.grad is not None}):
            model.zero_grad(set_to_none=True)
            self._log.record(state.global_step, "skip", "skipped. Its gradients were not finite.")
