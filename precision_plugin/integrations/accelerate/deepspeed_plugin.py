"""An `Accelerator` that uses DeepSpeed. Its calls end in the engine, which does the protecting."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from precision_plugin.base.parallel import is_a
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.accelerate.checkpoints import checkpointed, rotation_of
from precision_plugin.integrations.deepspeed import engine, sections
from precision_plugin.integrations.model_registry import ModelRegistry


def protect_with_deepspeed(accelerator: Any, keywords: Mapping[str, Any]) -> ModelRegistry:
    """The registry only supplies the guard, until there is an engine."""
    ds_config = accelerator.state.deepspeed_plugin.deepspeed_config
    settled = copy.deepcopy(ds_config)
    for name in ("fp16", "bf16"):  # Accelerate writes this where the user wrote nothing
        if settled.get(name, {}).get("enabled") is False:
            del settled[name]["enabled"]
    settings = sections.settle(settled, keywords)
    registry = ModelRegistry(settings, accelerator.device)
    ds_config.update(settled)

    def attach(prepared: Sequence[Any]) -> None:
        for each in prepared:
            if _trains(each) and not engine.is_protected(each):
                run = engine.attach(each, settings, registry).run
                run.bind(replace(run.host, checkpointed=partial(checkpointed, accelerator)))

    def save_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with rotation_of(accelerator, registry.run):
            return original(*args, **kwargs)

    def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with engine.made_by_an_adapter():
            results = original(*args, **kwargs)
        attach(results if len(args) > 1 else [results])
        return results

    registry.patches.wrap(accelerator, "prepare", prepare)
    registry.patches.wrap(accelerator, "save_state", save_state)
    attach(compat.prepared_models(accelerator))  # an earlier guard has been closed
    return registry


def _trains(prepared: Any) -> bool:
    if not is_a(prepared, "DeepSpeedEngine") or prepared.optimizer is None:
        return False
    return not is_a(prepared.optimizer, "DeepSpeedZeRoOffload")
