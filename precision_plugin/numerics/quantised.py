"""Run bitsandbytes' layers in fp32. They choose their own dtype, whatever they are handed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_plugin.base.parallel import is_a

Forward = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def is_packed(tensor: Tensor) -> bool:
    """4-bit weights may be stored in a half tensor, whose elements mean nothing as floats."""
    return getattr(tensor, "quant_state", None) is not None


def bits_of(module: nn.Module) -> int | None:
    """Return the width of a bitsandbytes layer's weights, or None for any other module."""
    if is_a(module, "Linear4bit") and hasattr(module, "compute_dtype"):
        return 4
    return 8 if is_a(module, "Linear8bitLt") and hasattr(module, "state") else None


def run_4bit(layer: Any, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The layer dequantises into its `compute_dtype`."""
    before = layer.compute_dtype, layer.compute_type_is_set
    layer.compute_dtype, layer.compute_type_is_set = torch.float32, True
    try:
        return forward(args, kwargs)
    finally:
        layer.compute_dtype, layer.compute_type_is_set = before


def run_8bit(layer: Any, x: Tensor) -> Tensor:
    """The int8 kernel takes only fp16, so dequantise each row by its absolute maximum."""
    weight = layer.weight
    if weight.dtype == torch.int8:
        row_maxima = weight.SCB if weight.SCB is not None else layer.state.SCB
        weight = weight.data.float() * (row_maxima.float() / 127).unsqueeze(1)
    return F.linear(x, weight.float(), None if layer.bias is None else layer.bias.float())
