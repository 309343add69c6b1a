"""Protect whichever framework a script turns out to use, or its own loop, importing none for it."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from precision_plugin.base.patches import PERMANENT
from precision_plugin.integrations.protect import protect
from precision_plugin.integrations.torch_loop.finder import LoopFinder
from precision_plugin.serving.found_models import watch_for_frozen_models
from precision_plugin.settings import Settings

_OWNER = "_precision_plugin_owner"


@functools.cache
def loop_finder() -> LoopFinder:
    return LoopFinder()


def install(settings: Settings) -> None:
    watch_for_frozen_models(settings)
    loop_finder()
    hooks: dict[str, Callable[[Any], None]] = {
        "accelerate.accelerator": _accelerate,
        "transformers.trainer": _transformers,
        "deepspeed": _deepspeed,
    }
    for package in ("lightning.pytorch", "pytorch_lightning"):
        hooks[f"{package}.trainer.trainer"] = lambda module: _lightning(module.Trainer)
        hooks[f"{package}.strategies.launchers.subprocess_script"] = _relaunch_through_us
    for package in ("lightning.fabric", "lightning_fabric"):
        hooks[f"{package}.fabric"] = lambda module: _lightning(module.Fabric)
        hooks[f"{package}.strategies.launchers.subprocess_script"] = _relaunch_through_us
    sys.meta_path.insert(0, _AfterImport(hooks))


class _AfterImport(MetaPathFinder):
    """Calls a hook on each of some modules, once it has been imported."""

    def __init__(self, hooks: dict[str, Callable[[Any], None]]) -> None:
        self._hooks = hooks

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (hook := self._hooks.pop(name, None)) is None:
            return None
        spec: Any = find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), hook(module))
        found: ModuleSpec | None = spec
        return found


def _protect_first(name: str, original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On first use, so that a script which calls `protect` itself is left to do so."""
    loop_finder().stand_down()
    if hasattr(self, "guard"):
        return original(self, *args, **kwargs)
    protect(getattr(self, _OWNER, self))
    return getattr(self, name)(*args, **kwargs)


def _accelerate(module: Any) -> None:
    for name in ("prepare", "prepare_model", "prepare_optimizer"):
        PERMANENT.wrap(module.Accelerator, name, functools.partial(_protect_first, name))


def _transformers(module: Any) -> None:
    def note_owner(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        setattr(self.accelerator, _OWNER, self)

    def train(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop_finder().stand_down()
        if not hasattr(self.accelerator, "guard"):
            protect(self)
        return original(self, *args, **kwargs)

    PERMANENT.wrap(module.Trainer, "__init__", note_owner)
    PERMANENT.wrap(module.Trainer, "train", train)


def _deepspeed(module: Any) -> None:
    def initialize(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        from precision_plugin.integrations.deepspeed import engine
        from precision_plugin.integrations.deepspeed.initialize import initialize

        loop_finder().stand_down()
        if engine.is_left_to_an_adapter():
            return original(*args, **kwargs)
        made = initialize(*args, **kwargs)
        engine.mark_protected_by_runner(made[0])
        return made

    PERMANENT.wrap(module, "initialize", initialize)


def _lightning(cls: Any) -> None:
    def with_our_plugin(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        from precision_plugin.integrations.lightning.install import PROTECTED
        from precision_plugin.integrations.lightning.plugin import protect_as_built

        loop_finder().stand_down()
        original(self, *args, **kwargs)
        if not hasattr(self, PROTECTED):
            protect_as_built(self, kwargs.get("precision"))

    PERMANENT.wrap(cls, "__init__", with_our_plugin)


def _relaunch_through_us(module: Any) -> None:
    """Lightning starts the other ranks by running the script again."""

    def through_us(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        command = result[0] if isinstance(result, tuple) else result
        if command[1:3] != ["-m", "precision_plugin"]:
            command[1:1] = ["-m", "precision_plugin"]
        return result

    for name in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd"):
        PERMANENT.wrap(module, name, through_us)
