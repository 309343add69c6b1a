"""Notice someone who trains a model that was protected only for inference."""

from typing import Any

from torch import Tensor, nn

from precision_plugin.reporting import serving_messages
from precision_plugin.reporting.incidents import logger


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
