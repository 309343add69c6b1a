"""The methods of an `Accelerator` that protection changes."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from precision_plugin import config
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import process_rank
from precision_plugin.drivers.user_loop.window import Position
from precision_plugin.errors import SettingsError
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.accelerate.checkpoints import (
    StateReader,
    checkpointed,
    rotation_of,
)
from precision_plugin.integrations.accelerate.launcher import launch_block
from precision_plugin.integrations.accelerate.observed import Observed
from precision_plugin.integrations.accelerate.scaler import Scaler
from precision_plugin.integrations.accelerate.watched import Watched
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.numerics import export
from precision_plugin.reporting.incidents import logger
from precision_plugin.training.run import Run

_SCALER_OPTIONS = ("init_scale", "growth_interval")


_PROTECTED = "_is_protected"


def protect_accelerator(
    accelerator: Any, keywords: Mapping[str, Any], owner: Any = None
) -> ModelRegistry:
    """`owner` is the `transformers.Trainer` that made it, if one did."""
    if hasattr(accelerator, _PROTECTED):
        raise SettingsError(
            "protect() has already been called on this. Keep the guard that the first call "
            "returned, and give that call all the settings."
        )
    if not hasattr(accelerator, "guard"):  # what a closed guard had prepared can be taken back
        _refuse_if_prepared(accelerator, owner)
    if accelerator.distributed_type.value == "DEEPSPEED":
        from precision_plugin.integrations.accelerate.deepspeed_plugin import protect_with_deepspeed

        registry = protect_with_deepspeed(accelerator, keywords)
    else:
        handler = accelerator.scaler_handler
        defaults = {name: getattr(handler, name) for name in _SCALER_OPTIONS} if handler else {}
        settings = config.resolve(keywords, launch_block, compat.given_dtype(accelerator), defaults)
        if settings.observe:
            settings = replace(settings, has_stock_scaler=True)
            if settings.preferred is not None and not accelerator.native_amp:  # fp16 on a CPU
                settings = replace(settings, dtype=None, preferred=torch.float32)
        if handler:
            factors = handler.growth_factor, handler.backoff_factor
            settings = replace(settings, scale_factors=factors)
        alone = accelerator.num_processes == 1 and process_rank() is not None
        registry = ModelRegistry(replace(settings, alone=alone), accelerator.device)
        with registry.patches.undone_on_error():
            (Observed if settings.observe else Protected).take_over(accelerator, registry, owner)
    registry.patches.set(accelerator, _PROTECTED, True)
    return registry


def _refuse_if_prepared(accelerator: Any, owner: Any) -> None:
    if owner is None:
        late = bool(compat.prepared_models(accelerator) or compat.prepared_optimizers(accelerator))
        where = "making the Accelerator, before prepare()"
    else:  # a model that is neither sharded nor in an engine can be taken over
        is_bound = accelerator.is_fsdp2 or owner.is_deepspeed_enabled
        late, where = (
            is_bound and compat.is_prepared(owner.model),
            "making the Trainer, before train() or evaluate()",
        )
    if late:
        raise SettingsError(f"It is too late for protect(). Call it straight after {where}.")


class Protected(Watched):
    """Its backward, its scaler and its checkpoints are the guard's."""

    scaler: Scaler | None

    def choose_scaler(self, patches: Patches) -> None:
        patches.set(self, "native_amp", False)  # so it neither wraps a forward nor unscales
        patches.set(self, "scaler", Scaler(self._registry.loop, self, self._owner is None))

    @override
    def _add_optimizer(self, optimizer: Any) -> None:
        super()._add_optimizer(optimizer)
        self._bind()

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """FSDP2 does not go through `prepare_model`."""
        if not (self.is_fsdp2 and any(isinstance(each, nn.Module) for each in args)):
            return super().prepare(*args, **kwargs)
        as_found = self._registry.run.settings.as_found
        with (
            nullcontext()
            if as_found
            else compat.sharding_as_loaded(self, self._registry.guard.dtype)
        ):
            results = super().prepare(*args, **kwargs)
        for each in results if len(args) > 1 else [results]:
            if isinstance(each, nn.Module):
                self._registry.upcast(each)
                self.take_in(each)
        return results

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        evaluating = kwargs.get("evaluation_mode", len(args) > 1 and args[1])
        if not evaluating:
            self._registry.upcast(model)
        return self.take_in(super().prepare_model(model, *args, **kwargs))

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        steps, is_trainer = self.gradient_accumulation_steps, self._owner is not None
        if not self.sync_gradients:
            position = Position.HIDDEN if is_trainer else Position.EARLY
        else:  # with one step, the user may be accumulating by hand
            position = Position.LAST if is_trainer or steps > 1 else Position.UNKNOWN
        self._registry.loop.backward(
            loss / steps if steps > 1 else loss, position=position, **kwargs
        )

    def unscale_gradients(self, *args: Any, **kwargs: Any) -> None:
        """Clipping by value, and clipping by hand, begin with this."""
        self._registry.loop.check()

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return self._registry.loop.clip(super().clip_grad_norm_, *args, **kwargs)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with export.as_loaded(model):
            return super().save_model(model, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Damaged weights are not saved, and no good folder makes way for a doubtful one."""
        run, is_named = self._bind(), self.project_configuration.automatic_checkpoint_naming
        together = run.ranks.size == 1 or is_named or self.is_fsdp2
        if not together and (cause := run.before_lone_save()) is not None:
            logger.error("The state was not saved: %s", cause, extra={"own": True})
            return None
        keeper, is_known = run.rollback.keeper, isinstance(run.host.reader, StateReader)
        with rotation_of(self, run) if together else nullcontext():
            if is_known and output_dir is not None and not is_named:
                keeper.make_way(output_dir)
            folder = super().save_state(output_dir, *args, **kwargs)
            if is_known:
                keeper.note_saved(folder, StateReader.has_optimizer(folder))
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        """A stock checkpoint has a scaler's file only if it is from fp16."""
        scaler, run, folders = self.scaler, self._bind(), []
        assert scaler is not None
        try:
            self.scaler = None
            with self.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
                result = super().load_state(*args, **kwargs)
        finally:
            self.scaler = scaler
            run.after_load()
        if (path := Path(folders[0], "scaler.pt")).exists():
            scaler.load_state_dict(torch.load(path, weights_only=True))
        if isinstance(run.host.reader, StateReader):
            run.after_resume(folders[0], StateReader.has_optimizer(folders[0]))
        return result

    def register_for_checkpointing(self, *objects: Any) -> None:
        super().register_for_checkpointing(*objects)
        self._bind().rollback.find_averages()

    def _bind(self) -> Run:
        """Tell the run what `save_state` saves, and return it. A Trainer has its own files."""
        run = self._registry.run
        if run.host.reader is None and self._owner is None:
            reader = StateReader(self, run.state, super().load_state)
            run.bind(replace(run.host, reader=reader, checkpointed=partial(checkpointed, self)))
        return run
