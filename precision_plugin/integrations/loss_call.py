"""A Trainer's `compute_loss`, with only that part of it in half which stock has in half.

Stock leaves the loss code outside autocast, and so do we. But fp32 masters may then meet a half
tensor that matched the weights as they were loaded, which torch refuses. Such code runs under
autocast. Other code does not, since that would round a loss which stock computes in fp32.

Until torch has refused it once, a part of the model that the loss code calls by itself is in fp32.
"""

import copy
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from precision_plugin.drivers.user_loop.function_call import FunctionCall
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.errors import PrecisionError
from precision_plugin.integrations import entry
from precision_plugin.numerics import masters
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.replay.undo import Undo, chain_undo

_MIXED_DTYPES = re.compile(r"Half|BFloat16|mixed dtype|fp16|bf16")
"""In torch's messages, such as "mat1 and mat2 must have the same dtype, but got Half and Float"."""


class _NeedsAutocast(PrecisionError):
    """Being one of our errors, it passes the healer, which would look for a module to promote."""


class LossCall:
    """Stands in for `compute_loss(model, ...)`, for one model."""

    def __init__(self, loop: UserLoop, model: nn.Module, compute_loss: Callable[..., Any]) -> None:
        self._loop, self._model, self._compute_loss = loop, model, compute_loss
        self._function = FunctionCall(loop, model, self._compute, in_autocast=False)
        self._modes_seen: set[bool] = set()

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._function.in_autocast or not masters.has_masters(self._model):
            return self._run(inputs, args, kwargs)
        undo, as_given = self._capture(), copy.copy(inputs)  # the Trainer pops the labels
        try:
            return self._run(inputs, args, kwargs)
        except _NeedsAutocast:
            undo()
            self._function.in_autocast = True
        return self._run(as_given, args, kwargs)

    def _capture(self) -> Undo:
        """Dtypes that do not match show at once, so later calls do not pay for this."""
        if self._model.training in self._modes_seen:
            return chain_undo()
        self._modes_seen.add(self._model.training)
        return self._loop.run.isolation.capture_everything().restore

    def _run(self, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._model.training:
            return self._function.watched(*args, inputs=inputs, **kwargs)
        # In evaluation each model call is healed by itself.
        with self._loop.autocast() if self._function.in_autocast else nullcontext():
            return self._compute(*args, inputs=inputs, **kwargs)

    def _compute(self, *args: Any, inputs: Any, **kwargs: Any) -> Any:
        try:
            return self._compute_loss(self._model, inputs, *args, **kwargs)
        except RuntimeError as error:
            if self._would_autocast_help(error):
                raise _NeedsAutocast from error
            raise

    def _would_autocast_help(self, error: RuntimeError) -> bool:
        if self._function.in_autocast or is_replaying() or entry.came_from_a_model(error):
            return False
        return masters.has_masters(self._model) and bool(_MIXED_DTYPES.search(str(error)))
