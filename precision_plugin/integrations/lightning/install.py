"""Make `precision=<object>` work. Stock Lightning takes only strings there.

`Trainer.__init__` and `Fabric.__init__` are wrapped when the first plugin is made, never on import.
A call that has no plugin of ours in it goes through untouched.
"""

import functools
from collections.abc import Callable
from typing import Any

from precision_plugin.errors import SettingsError
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.adapter import LightningAdapter, adapter_of
from precision_plugin.integrations.lightning.callback import SafePrecisionCallback
from precision_plugin.integrations.lightning.fabric import attach_to_fabric
from precision_plugin.integrations.lightning.spawn import SpawnStateTransfer
from precision_plugin.parallel import is_a
from precision_plugin.patches import PERMANENT

_SUPPORTED_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")


PROTECTED = "_has_safe_precision"
"""The mark of a Trainer or Fabric that was given our plugin."""


@functools.cache
def accept_objects(ours: type) -> None:
    for namespace in compat.NAMESPACES:
        trainer, fabric = namespace.from_trainer("Trainer"), namespace.from_fabric("Fabric")
        to_fabric = functools.partial(_attach_to_fabric, namespace)
        PERMANENT.wrap(trainer, "__init__", functools.partial(_init, ours, _attach_to_trainer))
        PERMANENT.wrap(fabric, "__init__", functools.partial(_init, ours, to_fabric))


def _init(
    ours: type,
    attach: Callable[[Any, Any, LightningAdapter], None],
    original: Callable[..., None],
    self: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    if (plugin := _take_plugin(kwargs, ours)) is not None:
        setattr(self, PROTECTED, True)
    original(self, *args, **kwargs)
    if plugin is not None and (adapter := adapter_of(plugin)) is not None:
        _check_strategy(self.strategy)
        attach(self, plugin, adapter)


def _take_plugin(kwargs: dict[str, Any], ours: type) -> Any:
    """Find our plugin among the arguments, and remove it so that Lightning builds as usual."""
    given = kwargs.get("plugins")
    plugins = list(given) if isinstance(given, list | tuple) else [given] if given else []
    bases = tuple(each.from_fabric("plugins.Precision") for each in compat.NAMESPACES)
    choices = [each for each in plugins if isinstance(each, bases)]
    choices += [kwargs.get("precision"), compat.plugin_given_to(kwargs.get("strategy"))]
    choices = [choice for choice in choices if choice is not None]
    if ours in choices:
        raise SettingsError(f"Pass an instance, not the class: {ours.__name__}().")
    if not any(isinstance(choice, ours) for choice in choices):
        return None
    if len(choices) > 1:
        names = [repr(c) if isinstance(c, str | int) else type(c).__name__ for c in choices]
        raise SettingsError(
            f"There can be only one precision plugin, but got {' and '.join(names)}. Remove all "
            f"but one; to choose the type, pass {ours.__name__}(dtype=...)."
        )
    kwargs.pop("precision", None)
    kwargs["plugins"] = [each for each in plugins if each is not choices[0]]
    return choices[0]


def _check_strategy(strategy: Any) -> None:
    kinds = [cls.__name__ for cls in type(strategy).__mro__]
    foreign = any("XLA" in kind for kind in kinds)
    if foreign or not set(kinds) & set(_SUPPORTED_STRATEGIES):
        name = "FSDP1 (FSDPStrategy)" if "FSDPStrategy" in kinds else kinds[0]
        raise SettingsError(
            f"SafeMixedPrecision does not support {name}. Use DDP, or FSDP2 through "
            "ModelParallelStrategy."
        )


def _attach_to_trainer(trainer: Any, plugin: Any, adapter: LightningAdapter) -> None:
    compat.check(trainer)
    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        from precision_plugin.integrations.lightning.deepspeed_strategy import attach_to_strategy

        attach_to_strategy(trainer, adapter)
    else:
        trainer.strategy.precision_plugin = plugin
    if compat.starts_new_process(trainer.strategy):
        SpawnStateTransfer(trainer.strategy.launcher, plugin)
    listed = [each for each in trainer.callbacks if isinstance(each, SafePrecisionCallback)]
    others = [each for each in trainer.callbacks if not isinstance(each, SafePrecisionCallback)]
    # First, so that the weights are fp32 before another callback copies them.
    trainer.callbacks = [listed[0] if listed else SafePrecisionCallback(), *others]


def _attach_to_fabric(
    namespace: compat.Namespace, fabric: Any, plugin: Any, adapter: LightningAdapter
) -> None:
    if compat.starts_new_process(fabric.strategy):
        raise SettingsError(
            'Under Fabric, ddp_spawn and ddp_fork are not supported. Use strategy="ddp".'
        )
    if is_a(fabric.strategy, "DeepSpeedStrategy"):
        raise SettingsError("Under Fabric, DeepSpeed is not supported. Use the Trainer.")
    attach_to_fabric(namespace, fabric, adapter)
