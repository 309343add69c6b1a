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
from precision_plugin.integrations.patching import shadow
from precision_plugin.recovery.state import Stateful
from precision_plugin.stepping.step import StepResult
from precision_plugin.stepping.supervisor import Supervisor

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
    accelerator = protect_accelerator(trainer.accelerator, keywords, owner=trainer)
    if not accelerator.is_fsdp2:
        # Now, since a checkpoint would be rounded into half weights before they are prepared.
        accelerator._assembly.upcast(trainer.model)
        accelerator.take_in(trainer.model)
    trainer.add_callback(_Adapter(trainer, accelerator.guard))
    return accelerator.guard


class _Loss(nn.Module):
    """`compute_loss` as a module. A call that returns its loss can be replayed whole."""

    def __init__(self, run: Supervisor, model: nn.Module, compute: Callable[..., Any]) -> None:
        super().__init__()
        self.run, self.model, self.compute = run, model, compute

    def forward(self, *args: Any, inputs: Any, **kwargs: Any) -> Any:
        with self.run.outside_autocast():  # as in stock, only the model computes in half
            return self.compute(self.model, inputs, *args, **kwargs)


class _Adapter(TrainerCallback):
    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer, self._guard = trainer, guard
        self._losses: dict[nn.Module, _Loss] = {}
        self._since_log: list[StepResult] = []
        trainer.accelerator.scaler.on_step = self._note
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
        run = self._guard._run
        if not model.training or run.depth:
            return original(model, inputs, *args, **kwargs)
        if model not in self._losses:
            self._losses[model] = _Loss(run, model, original)
        with self._guard.autocast():
            return self._guard._loop.watcher._call(
                self._losses[model], *args, inputs=inputs, **kwargs
            )

    def _note(self, result: StepResult) -> None:
        if self._trainer.args.logging_strategy != "no":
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
