"""What a served model's weights say: its dtype and device, their damage, and that it is trained."""

from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.base.model import ModelTree, join
from precision_plugin.numerics import quantised
from precision_plugin.numerics.finite import can_overflow, is_plain, non_finite
from precision_plugin.numerics.masters import HALF
from precision_plugin.reporting import serving_messages
from precision_plugin.reporting.incidents import logger


class MainWeight:
    """Finds the weight that stands for a model: its largest half one, or else its largest.

    It keeps the places of the weights, since offloading replaces the tensors themselves.
    """

    def __init__(self, model: nn.Module, most: int | None = None) -> None:
        """Looking at only the `most` likely is quicker, but misses a later cast of a part."""
        places = [
            (slots, key)
            for module in model.modules()
            for slots in (module._parameters, module._buffers)
            for key, tensor in slots.items()
            if tensor is not None and tensor.is_floating_point() and not quantised.is_packed(tensor)
        ]
        self._places = sorted(places, key=lambda place: _rank(place[0][place[1]]))[:most]

    def find(self) -> Tensor | None:
        largest = None
        for slots, key in self._places:
            if (tensor := slots.get(key)) is not None:
                if tensor.dtype in HALF:
                    return tensor
                largest = tensor if largest is None else largest
        return largest

    @property
    def half_dtype(self) -> torch.dtype | None:
        weight = self.find()
        return weight.dtype if weight is not None and weight.dtype in HALF else None


def non_finite_weights(tree: ModelTree) -> list[str]:
    """Return the half weights that hold NaN or infinity, and such buffers, but for masks."""
    named = {
        join(name, key): tensor
        for name, module in tree.modules.items()
        for key, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and tensor.dtype in HALF
        if is_plain(tensor) and can_overflow(tensor) and not quantised.is_packed(tensor)
    }
    return [
        name
        for name in non_finite(named)
        if name in tree.parameters or not named[name].max() < torch.inf
    ]


def _rank(tensor: Any) -> tuple[bool, int]:
    return tensor.dtype not in HALF, 0 if nn.parameter.is_lazy(tensor) else -tensor.numel()


class BackwardWarning:
    """Warns once, when a gradient arrives at a weight. One for an input alone is no training."""

    def __init__(self) -> None:
        self._watched: set[nn.Module] = set()
        self._handles: list[Any] = []
        self._has_warned = False

    def watch(self, module: nn.Module) -> None:
        """Call before a forward that records a graph."""
        if not (self._has_warned or module in self._watched):
            trainable = [
                weight
                for weight in module.parameters()
                if weight.requires_grad and not nn.parameter.is_lazy(weight)
            ]
            self._handles += [p.register_post_accumulate_grad_hook(self._warn) for p in trainable]
            self._watched.update([module] if trainable else [])

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._watched, self._handles = set(), []

    def _warn(self, weight: Tensor) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s", serving_messages.TRAINED_WITHOUT_GUARD, extra={"own": True})
