"""Whether Lightning's Trainer has autocast's weight cache on, which depends on its version."""

from typing import Any

import torch

from precision_plugin.integrations.lightning import compat


def cache_of_stock(trainer: Any) -> bool:
    """Ask the plugin that ours stands in for. It has one context for training and evaluation."""
    stock = compat.namespace_of(trainer).from_trainer("plugins.MixedPrecision")
    with stock("bf16-mixed", "cpu").forward_context():
        return torch.is_autocast_cache_enabled()
