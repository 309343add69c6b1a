"""Find the models and optimizers of an unmodified script that uses nothing but torch.

Each new optimizer is traced to the outermost modules that hold its weights. The first call of one
of those with gradients on begins the training, and all that have been found by then are protected
together. If the script has given them to a guard or a framework first, they are left to that.

A later optimizer for the same weights takes the place of the earlier one.
"""

import gc
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin.base import parallel
from precision_plugin.base.model import ROOT, unwrap
from precision_plugin.base.patches import PERMANENT
from precision_plugin.base.ranks import process_rank
from precision_plugin.base.torch_internals import values_are_out_of_reach
from precision_plugin.calls import ownership
from precision_plugin.calls.gate import CallGate, Proceed, taker_of_compiled
from precision_plugin.errors import SettingsError
from precision_plugin.integrations.torch_loop.adapter import TorchLoop, attach_loop, those_that_step
from precision_plugin.numerics.masters import weights_of
from precision_plugin.reporting import idle_messages
from precision_plugin.reporting.incidents import logger


class LoopFinder:
    """There is one, which lasts as long as the process."""

    def __init__(self) -> None:
        self._is_on = True
        self._waiting: _Waiting | None = None
        self._loops: weakref.WeakSet[TorchLoop] = weakref.WeakSet()
        PERMANENT.wrap(Optimizer, "__init__", self._note_optimizer)

    def stand_down(self) -> None:
        """The script has turned out to use a framework."""
        self._is_on = False
        if self._waiting is not None:
            self._waiting.close()

    def close(self) -> None:
        """Finish any write, and give the summary."""
        for loop in list(self._loops):
            loop.close()

    def _note_optimizer(
        self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        weights = [each for each in weights_of([optimizer]) if isinstance(each, nn.Parameter)]
        if not (self._is_on and weights) or torch.compiler.is_compiling():
            return
        for loop in self._loops:
            if loop.trains_any_of(weights):
                loop.offer(optimizer)
                return
        models = _outermost_holders(weights)
        if models and not any(ownership.is_held(unwrap(model)) for model in models):
            if self._waiting is None or self._waiting.is_closed:
                self._waiting = _Waiting(self._loops)
            self._waiting.add(models, optimizer)


class _Waiting:
    """Models whose training has yet to begin. A part of one may be called first."""

    def __init__(self, loops: "weakref.WeakSet[TorchLoop]") -> None:
        self._loops, self.is_closed = loops, False
        self._models: list[nn.Module] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._gate = CallGate(self, PERMANENT, for_training=False)
        ownership.add(self)

    def add(self, models: list[nn.Module], optimizer: Optimizer) -> None:
        self._models = _outermost([*self._models, *models])
        self._optimizers.append(weakref.ref(optimizer))
        for model in models:
            for module in unwrap(model).modules():
                self._gate.route(module)

    def close(self) -> None:
        self._gate.close()
        self.is_closed, self._models = True, []

    def holds(self, module: nn.Module) -> bool:
        return False

    def give_way(self, modules: Collection[nn.Module], to_training: bool) -> None:
        if to_training and any(module in modules for module in self._gate.modules):
            self.close()

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not self._begins_training(module):
            return proceed(*args, **kwargs)
        self._protect()
        return module(*args, **kwargs)

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> Proceed | None:
        if torch.compiler.is_compiling() or not self._begins_training(wrapper):
            return None
        self._protect()
        return taker_of_compiled(wrapper)

    def _begins_training(self, module: nn.Module) -> bool:
        """All the ranks make a guard together, and only a parallel model shows that they call."""
        if not torch.is_grad_enabled() or values_are_out_of_reach("cpu"):
            return False
        if process_rank() is None or parallel.ddp_around(module) is not None:
            return True
        wrappers = parallel.Wrappers(module.modules(), {})
        return bool(wrappers.ddp or wrappers.has_dtensors)

    def _protect(self) -> None:
        optimizers = those_that_step([each for link in self._optimizers if (each := link())])
        trained = set(map(id, weights_of(optimizers)))
        models = [
            each for each in self._models if not trained.isdisjoint(map(id, each.parameters()))
        ]
        self.close()
        if not models:
            return
        named = {f"model_{n}" if n > 1 else ROOT: each for n, each in enumerate(models, start=1)}
        try:
            loop = attach_loop(named, optimizers, {})
        except SettingsError as error:  # which must not stop a run that stock would make
            logger.warning(
                "This run is not protected, and trains as it would in stock.\n  %s", error
            )
            return
        self._loops.add(loop)
        logger.warning("%s", idle_messages.found(map(unwrap, models), optimizers))


def _outermost_holders(weights: list[nn.Parameter]) -> list[nn.Module]:
    """A weight does not know its module, so this looks through all that there are."""
    wanted = set(map(id, weights))
    holders = (each for each in _all_modules() if not wanted.isdisjoint(map(id, each.parameters())))
    return _outermost(list(holders))


def _all_modules() -> Iterator[nn.Module]:
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module) and "_modules" in vars(each):
            yield each


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Keep each once, and none that is a part of another. The largest comes first."""
    parts = {id(part) for module in modules for part in module.modules() if part is not module}
    kept = {id(module): module for module in modules if id(module) not in parts}
    return sorted(kept.values(), key=lambda module: -sum(1 for _ in module.parameters()))
