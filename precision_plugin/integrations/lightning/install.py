"""Make `precision=<object>` work. Stock Lightning takes only strings there.

`Trainer.__init__` and `Fabric.__init__` are wrapped when the first plugin is made, never on import.
A call that has no plugin of ours in it goes through untouched.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from precision_plugin.base.parallel import is_a
from precision_plugin.base.patches import PERMANENT
from precision_plugin.errors import SettingsError
from precision_plugin.hardware.probe import examine, examine_machine
from precision_plugin.hardware.rules import decide
from precision_plugin.integrations.lightning import compat, hyperparameters, observed
from precision_plugin.integrations.lightning.adapter import LightningAdapter, adapter_of
from precision_plugin.integrations.lightning.callback import SafePrecisionCallback
from precision_plugin.integrations.lightning.fabric import attach_to_fabric
from precision_plugin.integrations.lightning.spawn import SpawnStateTransfer

_SUPPORTED_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")


PROTECTED = "_has_safe_precision"
"""The mark of a Trainer or Fabric that was given our plugin."""


@functools.cache
def accept_objects(ours: type) -> None:
    for namespace in compat.NAMESPACES:
        for cls in (namespace.from_trainer("Trainer"), namespace.from_fabric("Fabric")):
            PERMANENT.wrap(cls, "__init__", functools.partial(_init, ours))


def attach(owner: Any, plugin: Any, ours: type, stock: Any = None) -> bool:
    """Give the plugin to a Trainer or Fabric that is built. If it cannot work there, say why.

    `stock` is the plugin that the script has asked for, which an observed run keeps.
    """
    adapter = adapter_of(plugin)
    assert adapter is not None
    if compat.is_trainer(owner):
        hyperparameters.save_as_stock(owner.strategy, ours)
    if (obstacle := _obstacle(owner)) is not None:
        adapter.stand_aside(obstacle, owner.global_rank)
        if is_a(owner.strategy, "DeepSpeedStrategy"):
            from precision_plugin.integrations.lightning.deepspeed_strategy import leave_engines

            leave_engines(owner.strategy)
    elif adapter.settings.observe and not is_a(owner.strategy, "DeepSpeedStrategy"):
        _observe(owner, adapter, stock)
    elif compat.is_trainer(owner):
        _attach_to_trainer(owner, plugin, adapter)
    else:
        attach_to_fabric(compat.fabric_namespace_of(owner), owner, adapter)
    return obstacle is None


def _observe(owner: Any, adapter: LightningAdapter, stock: Any) -> None:
    settings, is_trainer = (
        replace(adapter.settings, has_stock_scaler=True),
        compat.is_trainer(owner),
    )
    namespace = compat.namespace_of(owner) if is_trainer else compat.fabric_namespace_of(owner)
    if knows_of_us := stock is None:
        settings = replace(settings, dtype=settings.dtype or _probe(owner.accelerator))
        plugins = namespace.from_trainer if is_trainer else namespace.from_fabric
        device = "cpu" if is_a(owner.accelerator, "CPUAccelerator") else owner.accelerator.name()
        stock = observed.stock_plugin(plugins, settings, device)
    adapter.settings = settings
    if is_trainer:
        _attach_to_trainer(owner, observed.observing(stock, adapter), adapter)
    else:
        observed.ObservedFabric(owner, adapter, stock, knows_of_us)


def _init(
    ours: type, original: Callable[..., None], self: Any, /, *args: Any, **kwargs: Any
) -> None:
    if (plugin := _take_plugin(kwargs, ours)) is not None:
        setattr(self, PROTECTED, True)
    original(self, *args, **kwargs)
    if plugin is not None and (adapter := adapter_of(plugin)) and not attach(self, plugin, ours):
        dtype = adapter.settings.dtype or _probe(self.accelerator)
        compat.use_stock_precision(self, compat.precision_name(dtype))


def _probe(accelerator: Any) -> torch.dtype:
    """The ranks have not been launched, so this process must not touch a GPU."""
    if is_a(accelerator, "XLAAccelerator"):  # it has no mixed precision
        return torch.float32
    on_cpu = is_a(accelerator, "CPUAccelerator")
    return decide(examine([torch.device("cpu")], test=False) if on_cpu else examine_machine()).dtype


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


def _obstacle(owner: Any) -> str | None:
    kinds = [cls.__name__ for cls in type(owner.strategy).__mro__]
    if any("XLA" in kind for kind in kinds) or not set(kinds) & set(_SUPPORTED_STRATEGIES):
        name = "FSDP1 (FSDPStrategy)" if "FSDPStrategy" in kinds else kinds[0]
        return f"{name} is not supported. DDP is, and FSDP2 through ModelParallelStrategy."
    if compat.is_trainer(owner):
        return (missing := compat.missing_name(owner)) and (
            f"This Lightning has no Trainer.{missing}, which SafeMixedPrecision needs. "
            "Upgrade precision-plugin, or install Lightning 2.5 or 2.6."
        )
    if compat.starts_new_process(owner.strategy):
        return 'Under Fabric, ddp_spawn and ddp_fork are not supported. strategy="ddp" is.'
    if "DeepSpeedStrategy" in kinds:
        return "Under Fabric, DeepSpeed is not supported. Under the Trainer it is."
    return None


def _attach_to_trainer(trainer: Any, plugin: Any, adapter: LightningAdapter) -> None:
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
