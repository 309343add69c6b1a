"""The methods of an `Accelerator` that protection changes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn

from precision_plugin import config
from precision_plugin.base.model import unwrap
from precision_plugin.base.ranks import process_rank
from precision_plugin.drivers.user_loop.window import Position
from precision_plugin.errors import SettingsError
from precision_plugin.integrations import entry, frozen_calls
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.accelerate.checkpoints import (
    StateReader,
    checkpointed,
    rotation_of,
)
from precision_plugin.integrations.accelerate.launcher import launch_block
from precision_plugin.integrations.accelerate.scaler import Scaler
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.numerics import export, masters, weight_cache
from precision_plugin.reporting.incidents import logger
from precision_plugin.training.run import Run

_Accelerator = Any if TYPE_CHECKING else object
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
        if handler:
            factors = handler.growth_factor, handler.backoff_factor
            settings = replace(settings, scale_factors=factors)
        alone = accelerator.num_processes == 1 and process_rank() is not None
        registry = ModelRegistry(replace(settings, alone=alone), accelerator.device)
        with registry.patches.undone_on_error():
            Protected.take_over(accelerator, registry, owner)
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


class Protected(_Accelerator):  # type: ignore[misc, valid-type]
    """Mixed into the class of one `Accelerator`."""

    _registry: ModelRegistry
    _owner: Any
    scaler: Scaler | None

    @staticmethod
    def take_over(accelerator: Any, registry: ModelRegistry, owner: Any) -> None:
        patches = registry.patches
        # First, so that it runs last: it needs Accelerate's own settings to be back.
        patches.on_close(_hand_back, accelerator)
        registry.model_patches = patches.child()
        compat.mix_in(patches, accelerator, Protected)
        patches.set(accelerator, "_registry", registry)
        patches.set(accelerator, "_owner", owner)
        patches.set(accelerator, "native_amp", False)  # so it neither wraps a forward nor unscales
        patches.set(accelerator, "scaler", Scaler(registry.loop, accelerator))
        for model in compat.prepared_models(accelerator) if owner is None else ():
            accelerator.take_in(model)
        for optimizer in compat.prepared_optimizers(accelerator):
            accelerator.prepare_optimizer(optimizer)

    @property
    def mixed_precision(self) -> str:
        as_found = self._registry.run.settings.as_found
        return "no" if as_found else compat.PRECISIONS[self._registry.guard.dtype]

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

    def take_in(self, wrapped: nn.Module) -> nn.Module:
        as_found = self._registry.run.settings.as_found
        if as_found and masters.has_masters(wrapped):  # they decide the dtype that is entered
            self._add(wrapped)
        compat.remove_stock_autocast(unwrap(wrapped))
        handler = self.autocast_handler or AutocastKwargs()
        self._registry.run.precision.cache_enabled = handler.cache_enabled is not False
        if handler.enabled or masters.has_masters(wrapped):
            patches, loop = self._registry.model_patches, self._registry.loop
            entry.attach(patches, entry.entrance_of(wrapped), loop, widen=not as_found)
        self._add(wrapped)
        if not any(weight.requires_grad for weight in wrapped.parameters()):
            frozen_calls.attach(self._registry.model_patches, wrapped, self._registry.loop)
        return wrapped

    def _add(self, wrapped: nn.Module) -> None:
        if unwrap(wrapped) not in self._registry.run.tree.auxiliaries.values():
            self._registry.add_model(wrapped)
        else:
            self._registry.run.rescan_model()

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        self._registry.add_optimizer(_set_scalers(prepared, self.scaler))
        self._bind()
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        run = self._registry.run
        run.bind(replace(run.host, schedulers=compat.prepared_schedulers(self)))
        return prepared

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

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        handler = autocast_handler or self.autocast_handler or AutocastKwargs()
        cache_enabled, loop = handler.cache_enabled, self._registry.loop
        if cache_enabled is None:  # now, since our autocast sets it as the model's forward has it
            cache_enabled = torch.is_autocast_cache_enabled()
        with (
            loop.autocast() if handler.enabled else torch.autocast(self.device.type, enabled=False),
            weight_cache.switched(cache_enabled),
        ):
            yield

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        if not keep_fp32_wrapper and self._owner is None:
            entry.detach(entry.entrance_of(model))
        return super().unwrap_model(model, keep_fp32_wrapper, *args, **kwargs)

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

    def free_memory(self, *objects: Any) -> Any:
        """A Trainer calls this each time that it starts, mostly to go on with the same model."""
        registry = self._registry
        if self._owner is not None and unwrap(self._owner.model) in registry.run.tree.names:
            registry.set_optimizers([])
        elif registry.models:
            registry.start_afresh()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        self._registry.run.finish()
        super().end_training()


def _hand_back(accelerator: Any) -> None:
    """Leave what was prepared under protection as stock Accelerate would have prepared it."""
    for optimizer in compat.prepared_optimizers(accelerator):
        _set_scalers(optimizer, accelerator.scaler)
    for model in compat.prepared_models(accelerator) if not accelerator.is_fsdp2 else ():
        compat.add_stock_autocast(accelerator, unwrap(model))


def _set_scalers(prepared: Any, scaler: Any) -> Any:
    """Give `scaler` to Accelerate's wrappers of an optimizer, and return the optimizer inside."""
    while hasattr(prepared, "step_was_skipped"):
        if prepared.scaler is not scaler:
            compat.set_scaler(prepared, scaler)
        prepared = prepared.optimizer
    return prepared
