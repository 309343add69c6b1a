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
from precision_plugin.calls import ownership
from precision_plugin.calls.gate import CallGate, Proceed, is_free, taker_of_compiled
from precision_plugin.errors import SettingsError
from precision_plugin.numerics.masters import HALF
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.reporting.incidents import logger
from precision_plugin.settings import Settings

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
    """Return what ends the protection. Of the run's settings, only three apply."""
    from precision_plugin.serving.server import Server

    name, own = (
        type(model).__name__,
        Settings(observe=settings.observe, heal=settings.heal, audit=settings.audit),
    )
    try:
        return Server({name: model}, own, unasked=True).close
    except SettingsError as error:  # which must not stop a run that stock would make
        logger.warning("The frozen %s is not protected: %s", name, error)
        return lambda: None


def _mark(model: nn.Module, settings: Settings) -> None:
    if not is_free(model) or isinstance(model, torch.jit.ScriptModule):
        return
    if any(weight.dtype in HALF for weight in model.parameters()):
        modules = [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]
        if not any(map(ownership.is_held, modules)):
            ownership.take_over(set(modules), to_training=False)  # from the marks of its parts
            ownership.add(_Marked(model, modules, settings))


class _Marked:
    """A model that waits for its first call. A part of it may be called first."""

    def __init__(self, model: nn.Module, modules: list[nn.Module], settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._gate = CallGate(self, PERMANENT, for_training=False)
        for module in filter(is_free, modules):
            self._gate.route(module)

    def holds(self, module: nn.Module) -> bool:
        return False

    def give_way(self, modules: Collection[nn.Module], to_training: bool) -> None:
        if any(module in modules for module in self._gate.modules):
            self._gate.close()

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        """Decide, and then pass the call to whatever has taken our place."""
        if torch.compiler.is_compiling():
            return proceed(*args, **kwargs)
        self._decide()
        return module(*args, **kwargs)

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> Proceed | None:
        if torch.compiler.is_compiling():
            return None
        self._decide()
        return taker_of_compiled(wrapper)

    def _decide(self) -> None:
        self._gate.close()
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self._model.parameters())
        if not trains:
            ownership.note_protected()
            serve_unasked(self._model, self._settings)
