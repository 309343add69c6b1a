"""`transformers.Trainer`: its `Accelerator` is protected, and `compute_loss` is replayed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import TrainerCallback
from typing_extensions import override

from precision_plugin.drivers.step_result import StepResult
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.errors import SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations.accelerate.adapter import protect_accelerator
from precision_plugin.integrations.function_call import FunctionCall
from precision_plugin.patches import Patches
from precision_plugin.recovery.training_state import Stateful

PRIVATE_NAMES = ("_save_checkpoint",)


def protect_trainer(trainer: Any, keywords: Mapping[str, Any]) -> Guard:
    if trainer.args.n_gpu > 1:
        raise SettingsError(
            "With several GPUs in one process the Trainer uses nn.DataParallel, which is not "
            "supported. Launch with `accelerate launch train.py`, or set CUDA_VISIBLE_DEVICES=0."
        )
    if "lomo" in str(trainer.args.optim).lower() or "layerwise" in str(trainer.args.optim).lower():
        raise SettingsError(
            f"optim={trainer.args.optim.value} updates the weights during the backward, before "
            "the gradients can be checked. Use another optimizer."
        )
    for name in PRIVATE_NAMES:
        if not hasattr(trainer, name):
            raise SettingsError(f"This Trainer has no {name}. Upgrade precision-plugin.")
    accelerator = trainer.accelerator
    registry = protect_accelerator(accelerator, keywords, owner=trainer)
    try:
        if not (accelerator.is_fsdp2 or trainer.is_deepspeed_enabled):
            # Now, since a checkpoint would be rounded into half weights before they are prepared.
            registry.upcast(trainer.model)
            accelerator.take_in(trainer.model)
        _TrainerAdapter(trainer, registry.loop)
    except BaseException:
        registry.guard.close()
        raise
    accelerator.guard = registry.guard
    return registry.guard


class _TrainerAdapter(TrainerCallback):
    """A callback of the Trainer, which also stands in for three of its methods."""

    def __init__(self, trainer: Any, loop: UserLoop) -> None:
        self._trainer, self._loop = trainer, loop
        self._losses: dict[nn.Module, FunctionCall] = {}
        self._since_log: list[StepResult] = []
        patches = loop.runtime.patches
        patches.wrap(trainer, "compute_loss", self._compute_loss)
        patches.wrap(trainer, "log", self._log)
        patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        trainer.add_callback(self)
        patches.on_close(trainer.pop_callback, self)

    @override
    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        runtime, scheduler = self._loop.runtime, self._trainer.lr_scheduler
        schedulers = [scheduler] if isinstance(scheduler, Stateful) else []
        runtime.bind(replace(runtime.host, schedulers=schedulers, log_dir=args.output_dir))

    @override
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._loop.runtime.before_save()  # no next step would notice damage
        self._loop.runtime.finish()
        self._losses.clear()

    def _compute_loss(
        self, original: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not model.training:
            return original(model, inputs, *args, **kwargs)
        if model not in self._losses:

            def compute(*args: Any, inputs: Any, **kwargs: Any) -> Any:
                return original(model, inputs, *args, **kwargs)

            # As in stock, only the model computes in half.
            self._losses[model] = FunctionCall(self._loop, model, compute, in_autocast=False)
        return self._losses[model].watched(*args, inputs=inputs, **kwargs)

    @override
    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.logging_strategy != "no" and (result := self._loop.last_result) is not None:
            self._since_log.append(result)

    def _log(
        self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The stock log shows a skipped step as a loss of 0.0, or as the mean so far."""
        if "loss" in logs or "train_loss" in logs:
            logs = logs | self._loop.runtime.metrics()
        if "loss" in logs:
            steps, self._since_log = self._since_log, []
            losses = [step.loss for step in steps if step.applied]
            if len(losses) < len(steps):
                logs["loss"] = sum(losses) / len(losses) if losses else math.nan
            if steps and not steps[-1].applied:
                logs["grad_norm"] = math.nan
        return original(logs, *args, **kwargs)

    def _save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Damaged weights are rolled back, and no older folder makes way for doubtful ones."""
        with Patches() as patches:
            if not self._loop.runtime.before_save():
                patches.set(self._trainer.args, "save_total_limit", None)
            original(*args, **kwargs)
