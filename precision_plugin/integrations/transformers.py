"""`transformers.Trainer`: its `Accelerator` is protected, and `compute_loss` is replayed."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback
from typing_extensions import override

from precision_plugin.base.model import unwrap
from precision_plugin.base.patches import Patches
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.guard import Guard
from precision_plugin.integrations.accelerate.adapter import protect_accelerator
from precision_plugin.integrations.auxiliary_models import take_in_auxiliary_models
from precision_plugin.integrations.loss_call import LossCall
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.integrations.rotation import Folders, guarded_rotation
from precision_plugin.integrations.trainer_checkpoints import TrainerReader
from precision_plugin.integrations.unprotected_trainer import leave_unprotected, obstacle
from precision_plugin.numerics import export
from precision_plugin.plans.saved_plan import FILE_NAME
from precision_plugin.policy import validation
from precision_plugin.rollback.reader import Reader
from precision_plugin.rollback.training_state import Stateful
from precision_plugin.training.step import StepResult

PRIVATE_NAMES = ("_save_checkpoint", "_inner_training_loop", "_save_scaler", "_load_scaler")
_STATE_FILE = "safe_precision.pt"
"""What scaler.pt is called outside fp16, where a stock Trainer would crash on finding one."""


def protect_trainer(trainer: Any, keywords: Mapping[str, Any]) -> Guard:
    if found := obstacle(trainer, PRIVATE_NAMES):
        return leave_unprotected(trainer, keywords, found)
    accelerator = trainer.accelerator
    registry = protect_accelerator(accelerator, keywords, owner=trainer)
    try:
        if not (accelerator.is_fsdp2 or trainer.is_deepspeed_enabled):
            # Now, since a checkpoint would be rounded into half weights before they are prepared.
            registry.upcast(model := _with_wrappers(trainer))
            accelerator.take_in(model)
            take_in_auxiliary_models(trainer, registry.loop, registry.model_patches)
            registry.run.precision.check_plan()
        _TrainerAdapter(trainer, registry)
    except BaseException:
        registry.guard.close()
        raise
    accelerator.guard = registry.guard
    return registry.guard


def _with_wrappers(trainer: Any) -> nn.Module:
    """A Trainer that has run before goes on with the wrappers that it has, such as DDP."""
    is_current = unwrap(trainer.model_wrapped) is unwrap(trainer.model)
    model: nn.Module = trainer.model_wrapped if is_current else trainer.model
    return model


class _LossTally:
    """The mean loss of the steps that took their course."""

    def __init__(self) -> None:
        self._sum, self._counted = 0.0, 0
        self.stock_is_wrong = self.last_was_dropped = False

    def add(self, result: StepResult, loop: UserLoop) -> None:
        self.last_was_dropped = loop.run.counters.last_was_undone
        self.stock_is_wrong |= self.last_was_dropped or loop.healed_late
        if not self.last_was_dropped and math.isfinite(result.loss):
            self._sum, self._counted = self._sum + result.loss, self._counted + 1

    @property
    def mean(self) -> float:
        return self._sum / self._counted if self._counted else math.nan


class _TrainerAdapter(TrainerCallback):
    """A callback of the Trainer, which also stands in for some of its methods."""

    def __init__(self, trainer: Any, registry: ModelRegistry) -> None:
        self._trainer, self._registry, self._loop = trainer, registry, registry.loop
        self._losses: dict[nn.Module, LossCall] = {}
        self._since_log = _LossTally()
        self._tally = _LossTally()
        self._in_checkpoint = False
        self._saved_to: str | None = None
        patches = registry.patches
        patches.wrap(trainer, "_inner_training_loop", self._train)
        patches.wrap(trainer, "compute_loss", self._compute_loss)
        patches.wrap(trainer, "log", self._log)
        if not registry.run.settings.observe:
            patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
            patches.wrap(trainer, "_save_scaler", self._save_scaler)
            patches.wrap(trainer, "_load_scaler", self._load_scaler)
            patches.wrap(trainer, "save_model", self._save_model)
        trainer.add_callback(self)
        patches.on_close(trainer.pop_callback, self)

    @property
    def _reader(self) -> Reader | None:
        """Under DeepSpeed it is the engine that saves and loads."""
        run = self._loop.run
        if self._trainer.is_deepspeed_enabled or run.settings.observe:
            return run.host.reader
        return TrainerReader(self._trainer)

    @override
    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        run, scheduler = self._loop.run, self._trainer.lr_scheduler
        schedulers = [scheduler] if isinstance(scheduler, Stateful) else []
        owners = [self._trainer]
        host = replace(run.host, log_dir=args.output_dir, has_logger=bool(args.report_to))
        run.bind(replace(host, owners=owners, schedulers=schedulers, reader=self._reader))
        for optimizer in self._registry.optimizers:
            validation.check_needs_no_closure(optimizer)
        take_in_auxiliary_models(self._trainer, self._loop, self._registry.model_patches)
        self._tally = _LossTally()
        if run.settings.observe and (step := self._trainer.state.global_step):  # it has resumed
            run.after_load(step)

    @override
    def on_train_end(self, *_: Any, **__: Any) -> None:
        run = self._loop.run
        run.before_save()  # no next step would notice damage
        run.log.listeners.tell(run.ranks)
        run.finish()
        self._losses.clear()

    def _compute_loss(
        self, original: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if model not in self._losses:
            self._losses[model] = LossCall(self._loop, model, original)
        return self._losses[model](inputs, *args, **kwargs)

    @override
    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if (result := self._loop.last_result) is not None:
            self._tally.add(result, self._loop)
            self._since_log.add(result, self._loop)
        self._loop.run.tell_listeners()

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if not self._tally.stock_is_wrong:
            return output
        return type(output)(output.global_step, self._tally.mean, output.metrics)

    def _log(
        self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The stock log shows a skipped step as a loss of 0.0, or as the mean so far."""
        if "train_loss" in logs and self._tally.stock_is_wrong:
            logs["train_loss"] = self._tally.mean  # in place: `train` returns this dict
        if ("loss" in logs or "train_loss" in logs) and self._loop.run.settings.log_metrics:
            logs = logs | self._loop.run.metrics()
        if "loss" in logs:
            steps, self._since_log = self._since_log, _LossTally()
            if steps.stock_is_wrong:
                logs["loss"] = steps.mean
            if steps.last_was_dropped:
                logs["grad_norm"] = math.nan
        return original(logs, *args, **kwargs)

    def _save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Damaged weights are rolled back, and no older folder makes way for doubtful ones."""
        run, options, state = self._loop.run, self._trainer.args, self._trainer.state
        prefix, folders = Path(options.output_dir, "checkpoint-"), None
        if options.should_save:
            folders = Folders(prefix, state.global_step, True, lambda: state.best_model_checkpoint)
        with guarded_rotation(run, options, "save_total_limit", folders), Patches() as patches:
            patches.set(self, "_in_checkpoint", True)
            patches.set(self, "_saved_to", None)
            original(*args, **kwargs)
            if self._saved_to is not None and isinstance(run.host.reader, TrainerReader):
                run.rollback.keeper.note_saved(self._saved_to, not options.save_only_model)

    def _save_scaler(self, original: Callable[[str], None], output_dir: str) -> None:
        scaler = self._trainer.accelerator.scaler
        if scaler is None or self._registry.guard.dtype == torch.float16:
            original(output_dir)
        elif self._trainer.args.should_save:
            torch.save(scaler.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_scaler(self, original: Callable[[str | None], None], checkpoint: str | None) -> None:
        scaler = self._trainer.accelerator.scaler
        if scaler is not None and checkpoint and (path := Path(checkpoint, _STATE_FILE)).exists():
            scaler.load_state_dict(torch.load(path, weights_only=True))
        original(checkpoint)
        if checkpoint and isinstance(reader := self._reader, TrainerReader):  # this is loaded last
            run = self._loop.run
            run.bind(replace(run.host, reader=reader))
            run.after_resume(checkpoint, reader.has_optimizer(checkpoint))

    def _save_model(
        self, original: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """A checkpoint keeps the masters, and any other save has the dtypes that were loaded.

        The plan goes first, since this may also push the folder to the hub.
        """
        if self._in_checkpoint:
            self._saved_to = self._saved_to or output_dir
        if self._trainer.args.should_save:
            folder = self._trainer.args.output_dir if output_dir is None else output_dir
            self._registry.guard.save_plan(Path(folder, FILE_NAME))
        # Ray Tune's checkpoints do not pass through `_save_checkpoint`.
        is_checkpoint = self._in_checkpoint or (output_dir and kwargs.get("_internal_call"))
        with nullcontext() if is_checkpoint else export.as_loaded(self._trainer.model):
            original(output_dir, *args, **kwargs)
