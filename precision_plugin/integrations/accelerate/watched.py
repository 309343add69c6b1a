"""The methods of an `Accelerator` that change in every run, whether protected or only observed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import AutocastKwargs
from torch import nn

from precision_plugin.base.model import unwrap
from precision_plugin.integrations import entry, frozen_calls
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.numerics import masters, weight_cache

_Accelerator = Any if TYPE_CHECKING else object


class Watched(_Accelerator):  # type: ignore[misc, valid-type]
    """A subclass is mixed into the class of one `Accelerator`, and supplies its `scaler`."""

    _registry: ModelRegistry
    _owner: Any

    @classmethod
    def take_over(cls, accelerator: Any, registry: ModelRegistry, owner: Any) -> None:
        patches = registry.patches
        # First, so that it runs last: it needs Accelerate's own settings to be back.
        patches.on_close(_hand_back, accelerator)
        registry.model_patches = patches.child()
        compat.mix_in(patches, accelerator, cls)
        patches.set(accelerator, "_registry", registry)
        patches.set(accelerator, "_owner", owner)
        accelerator.choose_scaler(patches)
        for model in compat.prepared_models(accelerator) if owner is None else ():
            accelerator.take_in(model)
        for optimizer in compat.prepared_optimizers(accelerator):
            accelerator.prepare_optimizer(optimizer)

    @property
    def mixed_precision(self) -> str:
        as_found = self._registry.run.settings.as_found
        return "no" if as_found else compat.PRECISIONS[self._registry.guard.dtype]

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
        self._add_optimizer(_set_scalers(prepared, self.scaler))
        return prepared

    def _add_optimizer(self, optimizer: Any) -> None:
        self._registry.add_optimizer(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        run = self._registry.run
        run.bind(replace(run.host, schedulers=compat.prepared_schedulers(self)))
        return prepared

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
