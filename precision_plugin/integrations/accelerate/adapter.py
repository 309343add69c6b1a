"""The methods of an `Accelerator` that protection changes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from precision_plugin import config
from precision_plugin.errors import SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations import entry
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.accelerate.launcher import launch_block
from precision_plugin.integrations.accelerate.scaler import Scaler
from precision_plugin.integrations.assembly import Assembly
from precision_plugin.model import unwrap
from precision_plugin.ranks import ALONE
from precision_plugin.reporting.incidents import logger

_Accelerator = Any if TYPE_CHECKING else object
_SCALER_OPTIONS = ("init_scale", "growth_interval")


def protect_accelerator(accelerator: Any, keywords: Mapping[str, Any], owner: Any = None) -> Guard:
    """`owner` is the `transformers.Trainer` that made it, if one did."""
    compat.check(accelerator)
    if hasattr(accelerator, "guard"):
        raise SettingsError(
            "protect() has already been called on this. Keep the guard that the first call "
            "returned, and give that call all the settings."
        )
    if compat.is_prepared(owner.model) if owner else compat.has_prepared_any(accelerator):
        where = (
            "making the Trainer, before train() or evaluate()"
            if owner
            else ("making the Accelerator, before prepare()")
        )
        raise SettingsError(f"It is too late for protect(). Call it straight after {where}.")
    if accelerator.distributed_type.value == "DEEPSPEED":
        from precision_plugin.integrations.accelerate.with_deepspeed import ProtectedEngine

        return _mix_in(ProtectedEngine, accelerator, keywords)
    handler = accelerator.scaler_handler
    defaults = {name: getattr(handler, name) for name in _SCALER_OPTIONS} if handler else {}
    settings = config.resolve(keywords, launch_block, compat.given_dtype(accelerator), defaults)
    return _mix_in(Protected, accelerator, Assembly(settings, accelerator.device), owner)


def _mix_in(methods: type, accelerator: Any, *arguments: Any) -> Guard:
    methods._take_over(accelerator, *arguments)  # type: ignore[attr-defined]
    accelerator.__class__ = type(type(accelerator).__name__, (methods, type(accelerator)), {})
    guard: Guard = accelerator.guard
    return guard


class Protected(_Accelerator):  # type: ignore[misc, valid-type]
    """Mixed into the class of one `Accelerator`."""

    def _take_over(self, assembly: Assembly, owner: Any) -> None:
        self._assembly, self._owner = assembly, owner
        self.native_amp = False  # Accelerate neither wraps a forward nor unscales
        self.scaler: Scaler | None = Scaler(assembly.guard)
        self.guard: Guard = assembly.guard

    @property
    def mixed_precision(self) -> str:
        return compat.PRECISIONS[self.guard.dtype]

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """FSDP2 does not go through `prepare_model`."""
        sharding = [each for each in args if isinstance(each, nn.Module) and self.is_fsdp2]
        for model in sharding:
            self._assembly.upcast(model)
        results = super().prepare(*args, **kwargs)
        for each in (results if len(args) > 1 else [results]) if sharding else ():
            if isinstance(each, nn.Module):
                self.take_in(each)
        return results

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        evaluating = kwargs.get("evaluation_mode", len(args) > 1 and args[1])
        if not evaluating:
            self._assembly.upcast(model)
        return self.take_in(super().prepare_model(model, *args, **kwargs))

    def take_in(self, wrapped: nn.Module) -> nn.Module:
        self._assembly.run.regions.close()  # they are put back, in front of the entry
        entry.attach(_entrance(wrapped), self.guard)
        self._assembly.run.on_close.append(partial(entry.detach, _entrance(wrapped)))
        self._assembly.add_model(wrapped)
        return wrapped

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        inner = prepared
        while hasattr(inner, "step_was_skipped"):
            inner = inner.optimizer
        self._assembly.add_optimizer(inner)
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        self._assembly.run.state.schedulers = list(self._schedulers)
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.guard.backward(loss / self.gradient_accumulation_steps, **kwargs)

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return self.guard._loop.clip(super().clip_grad_norm_, *args, **kwargs)

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        handler = autocast_handler or self.autocast_handler
        off = handler is not None and not handler.enabled
        with self.guard._run.outside_autocast() if off else self.guard.autocast():
            yield

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        if not keep_fp32_wrapper and self._owner is None:
            entry.detach(_entrance(model))
        return super().unwrap_model(model, keep_fp32_wrapper, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Damaged weights are not saved, and no older folder makes way for doubtful ones."""
        run, project = self._assembly.run, self.project_configuration
        with ExitStack() as stack:
            if run.ranks.size == 1 or project.automatic_checkpoint_naming or self.is_fsdp2:
                if not run.recourse.vet(None):
                    stack.callback(setattr, project, "total_limit", project.total_limit)
                    project.total_limit = None
            elif drop := run.find_poison(ALONE):  # the other ranks may not be saving
                logger.error("The state was not saved: %s", drop.cause, extra={"own": True})
                return None
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        """A stock checkpoint has a scaler's file only if it is from fp16."""
        scaler, self.scaler = self.scaler, None
        assert scaler is not None

        def load_scaler(_: Any, folder: str) -> None:
            if (path := Path(folder, "scaler.pt")).exists():
                scaler.load_state_dict(torch.load(path, weights_only=True))

        try:
            with self.register_load_state_pre_hook(load_scaler):
                return super().load_state(*args, **kwargs)
        finally:
            self.scaler = scaler
            self._assembly.run.recourse.snapshots.clear()

    def free_memory(self, *objects: Any) -> Any:
        """A Trainer calls this each time that it starts, mostly to go on with the same model."""
        assembly = self._assembly
        if self._owner is not None and unwrap(self._owner.model) in assembly.run.tree.names:
            assembly.set_optimizers([])
        elif assembly.models:
            assembly.start_afresh()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        self._assembly.run.finish()
        super().end_training()


def _entrance(wrapped: nn.Module) -> nn.Module:
    """Inside DDP, so that the unwrapped model has it too, but outside what is compiled."""
    return wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped
