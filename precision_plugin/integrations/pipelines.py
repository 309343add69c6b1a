"""Find the models in what `protect` is given for inference. No framework need be imported."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from precision_plugin.model import Models
from precision_plugin.parallel import is_a


def models_in(target: Any) -> Models | None:
    """A transformers pipeline has the names of its model, so one plan serves both."""
    if isinstance(target, nn.Module | Mapping):
        return target
    if is_a(target, "DiffusionPipeline") or is_a(target, "ModularPipeline"):
        return {name: c for name, c in target.components.items() if isinstance(c, nn.Module)}
    if is_a(target, "Pipeline") and isinstance(model := getattr(target, "model", None), nn.Module):
        return model
    return None
