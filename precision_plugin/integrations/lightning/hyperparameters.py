"""Keep the plugin out of a checkpoint's hyperparameters, or `weights_only=True` would refuse it.

A library that saves its Trainer's keywords gives the user no way to leave it out.
"""

import copy
from functools import partial
from typing import Any

from precision_plugin.base.patches import Patches

_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


def save_as_stock(strategy: Any, ours: type) -> None:
    """It lasts as long as the Trainer, and is pickled with it for `ddp_spawn`."""
    Patches().set(strategy, "save_checkpoint", partial(_save, strategy, ours))


def _save(strategy: Any, ours: type, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    name = strategy.precision_plugin.precision
    plain = {key: _without(ours, name, checkpoint[key]) for key in _KEYS if key in checkpoint}
    type(strategy).save_checkpoint(strategy, checkpoint | plain, *args, **kwargs)


def _without(ours: type, name: str, value: Any, key: Any = None) -> Any:
    """Return what a stock Trainer takes in its place. The user's containers are not changed."""
    if isinstance(value, ours):
        return None if key == "plugins" else name
    if isinstance(value, dict):
        new = {k: _without(ours, name, member, k) for k, member in value.items()}
        if any(new[k] is not member for k, member in value.items()):
            value = copy.copy(value)
            value.update(new)
    elif type(value) in (list, tuple):
        kept = [_without(ours, name, each) for each in value if not isinstance(each, ours)]
        if len(kept) != len(value) or any(a is not b for a, b in zip(kept, value, strict=True)):
            value = type(value)(kept)
    return value
