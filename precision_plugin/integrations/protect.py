"""`protect`: one call for a plain loop, and for each framework that has no plugin interface."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from precision_plugin import config
from precision_plugin.base.model import Models
from precision_plugin.base.parallel import is_a
from precision_plugin.errors import SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations.model_registry import ModelRegistry, idle_run
from precision_plugin.integrations.torch_loop.adapter import attach_loop


def protect(target: Any, /, optimizer: Any = None, **settings: Any) -> Guard:
    """Protect a training loop as it stands, given its model and `optimizer`.

    The model may be a dict of modules by name, and the optimizer a list. With no optimizer, give it
    an `Accelerator` before `prepare`, a `transformers.Trainer`, or a DeepSpeed engine.

    For inference, give it only a module, a dict of modules, or a pipeline of transformers or
    diffusers, and then call that as before.

    The keywords are those of docs/settings.md, and win over a `safe_precision` block in the config.
    """
    if optimizer is not None:
        return attach_loop(target, optimizer, settings).guard
    if is_a(target, "DeepSpeedEngine"):
        from precision_plugin.integrations.deepspeed import engine, sections

        if settings or not engine.is_protected_by_runner(target):
            engine.attach(target, sections.of_engine(target.config, settings))
        guard: Guard = target.guard
        return guard
    if is_a(target, "Accelerator") and hasattr(target, "prepare"):
        guard = target.guard = _of_accelerator(target, settings).guard
        return guard
    if is_a(target, "Trainer") and hasattr(target, "compute_loss"):
        from precision_plugin.integrations.transformers import protect_trainer

        return protect_trainer(target, settings)
    if (models := models_in(target)) is not None:
        from precision_plugin.serving.served_guard import serve

        return serve(models, settings)
    raise SettingsError(
        "protect() takes an Accelerator, a transformers Trainer, a DeepSpeed engine, or a model or "
        f"pipeline to serve, not {type(target).__name__}. For Lightning pass "
        "precision=SafeMixedPrecision(), and for a loop of your own call protect(model, optimizer)."
    )


def _of_accelerator(accelerator: Any, keywords: dict[str, Any]) -> ModelRegistry:
    from precision_plugin.integrations.accelerate import adapter, compat, launcher

    if (obstacle := compat.obstacle(accelerator)) is None:
        return adapter.protect_accelerator(accelerator, keywords)
    config.resolve(keywords, launcher.launch_block)  # a misspelt setting is still an error
    return idle_run(obstacle, compat.given_dtype(accelerator))


def models_in(target: Any) -> Models | None:
    """A transformers pipeline has the names of its model, so one plan serves both."""
    if isinstance(target, nn.Module | Mapping):
        return target
    if is_a(target, "DiffusionPipeline") or is_a(target, "ModularPipeline"):
        return {name: c for name, c in target.components.items() if isinstance(c, nn.Module)}
    if is_a(target, "Pipeline") and isinstance(model := getattr(target, "model", None), nn.Module):
        return model
    return None
