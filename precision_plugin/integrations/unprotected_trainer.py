"""A `transformers.Trainer` that cannot be healed trains as stock does, and is told so once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers import TrainerCallback
from typing_extensions import override

from precision_plugin import config
from precision_plugin.guard import Guard
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.accelerate.launcher import launch_block
from precision_plugin.integrations.model_registry import NOT_PROTECTED, idle_run
from precision_plugin.numerics.finite import non_finite
from precision_plugin.policy import validation
from precision_plugin.reporting.incidents import IncidentLog

_ONLY_SKIPS = "This run only skips steps whose gradients are not finite, and heals nothing"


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
    if (reason := compat.obstacle(trainer.accelerator)) is not None:
        return Obstacle(reason)
    if (reason := validation.other_parallelism(trainer.model)) is not None:
        return Obstacle(reason)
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
    settings = config.resolve(keywords, launch_block)  # a misspelt setting is still an error
    skips = found.can_skip and not settings.observe
    missing = _ONLY_SKIPS if skips else NOT_PROTECTED
    registry = idle_run(found.reason, compat.given_dtype(accelerator), missing=missing)
    scaler_skips = accelerator.scaler is not None and accelerator.scaler.is_enabled()
    if skips and not scaler_skips:
        trainer.add_callback(skipper := _Skipper(registry.run.log))
        registry.patches.on_close(trainer.pop_callback, skipper)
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

    @override
    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._log.listeners.tell()
