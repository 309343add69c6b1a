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
from precision_plugin.integrations.deepspeed.zero import trains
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

    def attach_any(prepared: Sequence[Any]) -> None:
        """An engine that only evaluates has the guard until there is one that trains."""
        engines = [each for each in prepared if is_a(each, "DeepSpeedEngine")]
        guarded = registry.run.host.wrappers
        if any(map(trains, engines)):
            if guarded and not trains(guarded[0]):
                registry.start_afresh()
            attach(engines)
        elif engines and not guarded:
            engine.attach(engines[0], settings, registry)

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
        attach_any(results if len(args) > 1 else [results])
        return results

    registry.patches.wrap(accelerator, "prepare", prepare)
    if not settings.observe:
        registry.patches.wrap(accelerator, "save_state", save_state)
    attach_any(compat.prepared_models(accelerator))  # an earlier guard has been closed
    return registry


def _trains(prepared: Any) -> bool:
    return is_a(prepared, "DeepSpeedEngine") and trains(prepared)
