"""`transformers.Trainer`: its `Accelerator` is protected, and `compute_loss` is replayed."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import TrainerCallback

from precision_plugin.errors import SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations.accelerate.adapter import protect_accelerator
from precision_plugin.integrations.function_call import FunctionCall
from precision_plugin.integrations.patching import shadow
from precision_plugin.recovery.state import Stateful
from precision_plugin.stepping.step import StepResult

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
    guard = protect_accelerator(accelerator, keywords, owner=trainer)
    if not (accelerator.is_fsdp2 or trainer.is_deepspeed_enabled):
        # Now, since a checkpoint would be rounded into half weights before they are prepared.
        accelerator._assembly.upcast(trainer.model)
        accelerator.take_in(trainer.model)
    trainer.add_callback(_Adapter(trainer, guard))
    return guard


class _Adapter(TrainerCallback):
    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer, self._guard = trainer, guard
        self._losses: dict[nn.Module, FunctionCall] = {}
        self._since_log: list[StepResult] = []
        patches = ExitStack()
        shadow(patches, trainer, "compute_loss", self._compute_loss)
        shadow(patches, trainer, "log", self._log)
        shadow(patches, trainer, "_save_checkpoint", self._save_checkpoint)

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        run, scheduler = self._guard._run, self._trainer.lr_scheduler
        run.state.schedulers = [scheduler] if isinstance(scheduler, Stateful) else []
        run.default_log_dir = args.output_dir

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._guard._run.recourse.vet(None)  # no next step would notice
        self._guard._run.finish()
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
            self._losses[model] = FunctionCall(self._guard._run, model, compute, in_autocast=False)
        return self._losses[model].watched(self._guard, *args, inputs=inputs, **kwargs)

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.logging_strategy != "no" and (result := self._guard._loop._ended) is not None:
            self._since_log.append(result)

    def _log(
        self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The stock log shows a skipped step as a loss of 0.0, or as the mean so far."""
        if "loss" in logs or "train_loss" in logs:
            logs = logs | self._guard._run.figures()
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
        options = self._trainer.args
        limit = options.save_total_limit
        try:
            options.save_total_limit = limit if self._guard._run.recourse.vet(None) else None
            original(*args, **kwargs)
        finally:
            options.save_total_limit = limit
