"""Protect the frozen half-precision models that an unmodified script keeps beside its run.

Such a model is handed to no framework. So whatever is cast, moved, frozen or put in evaluation is
marked if it has half weights, and its first call decides: one that no guard has taken, and that
cannot be trained by that call, is protected as by `protect(model)`.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from precision_plugin.base.model import unwrap
from precision_plugin.base.patches import PERMANENT
from precision_plugin.base.torch_internals import CALL_SLOT, Interceptor, intercept_late_wrappers
from precision_plugin.calls import claims
from precision_plugin.errors import SettingsError
from precision_plugin.numerics.masters import HALF
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.reporting.incidents import logger
from precision_plugin.settings import Settings
from precision_plugin.training.run import Runtime

_METHODS = ("to", "half", "bfloat16", "cuda", "requires_grad_", "eval")


def watch_for_frozen_models(settings: Settings) -> None:
    """This patches `nn.Module` until the process ends."""

    def mark(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        if not (torch.compiler.is_compiling() or is_replaying()):
            _mark(unwrap(module), settings)
        return result

    for name in _METHODS:
        PERMANENT.wrap(nn.Module, name, mark)


def serve_unasked(model: nn.Module, settings: Settings) -> Callable[[], None]:
    """Return what ends the protection. Only `heal` and `audit` of the run's settings apply."""
    from precision_plugin.serving.server import Server

    name, own = type(model).__name__, Settings(heal=settings.heal, audit=settings.audit)
    try:
        return Server({name: model}, own, unasked=True).close
    except SettingsError as error:  # which must not stop a run that stock would make
        logger.warning("The frozen %s is not protected: %s", name, error)
        return lambda: None


def _mark(model: nn.Module, settings: Settings) -> None:
    if vars(model).get(CALL_SLOT) is not None or isinstance(model, torch.jit.ScriptModule):
        return
    if any(weight.dtype in HALF for weight in model.parameters()):
        modules = [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]
        if not any(map(claims.is_held, modules)):
            claims.take_over(set(modules), to_training=False)  # from the marks of its parts
            claims.add(_Marked(model, modules, settings))
            PERMANENT.share(intercept_late_wrappers)


class _Marked:
    """A model that waits for its first call. A part of it may be called first."""

    def __init__(self, model: nn.Module, modules: list[nn.Module], settings: Settings) -> None:
        self._model, self._settings = model, settings
        free = (module for module in modules if vars(module).get(CALL_SLOT) is None)
        self._slots = {module: _Mark(self, module) for module in free}
        for module, slot in self._slots.items():
            vars(module)[CALL_SLOT] = slot

    def holds(self, module: nn.Module) -> bool:
        return False

    def give_way(self, modules: Collection[nn.Module], to_training: bool) -> None:
        if any(module in modules for module in self._slots):
            self._remove()

    def decide(self) -> None:
        if not self._slots:
            return
        self._remove()
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self._model.parameters())
        if not trains:
            Runtime.any_used = True
            serve_unasked(self._model, self._settings)

    def _remove(self) -> None:
        slots, self._slots = self._slots, {}
        for module, slot in slots.items():
            slot.marked = None
            if vars(module).get(CALL_SLOT) is slot:
                del vars(module)[CALL_SLOT]


class _Mark(Interceptor):
    """Has the decision made, and then passes the call to whatever has taken its place."""

    is_for_training = False

    def __init__(self, marked: _Marked, module: nn.Module) -> None:
        self.marked: _Marked | None = marked
        self._module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.marked is None or torch.compiler.is_compiling():
            return self._module._call_impl(*args, **kwargs)
        self.marked.decide()
        return self._module(*args, **kwargs)

    def outside(self, wrapper: nn.Module) -> Callable[..., Any] | None:
        if self.marked is None or torch.compiler.is_compiling():
            return None
        self.marked.decide()
        slot = vars(self._module).get(CALL_SLOT)
        return slot.outside(wrapper) if isinstance(slot, Interceptor) else None
