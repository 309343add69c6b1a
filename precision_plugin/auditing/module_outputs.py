"""The figures of each module's output, for the table that `audit` prints."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.auditing.distance import compare, relative_error
from precision_plugin.auditing.trials import ReplayPass
from precision_plugin.base import nested
from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.numerics.finite import can_overflow, is_plain

_SURELY_MASKED = -1e8


@dataclass
class OutputFigures:
    """The worst figures over a module's calls."""

    error: float = 0.0
    peak: float = 0.0
    """The largest magnitude in the shadow, leaving out a mask's fill."""
    underflow: float | None = None
    """The share of the output's gradient that is zero only in half."""


class OutputPass(ReplayPass):
    """Also measures what every module returns. It waits for the device each time."""

    def __init__(self, tree: ModelTree, dtype: torch.dtype) -> None:
        super().__init__(tree, dtype)
        self.outputs: dict[str, OutputFigures] = {}
        """In the order of return."""

    @contextmanager
    def watching(self, scale: float | None = None) -> Iterator[None]:
        def note_outputs(module: nn.Module, args: Any, output: Any) -> None:
            if module in self.tree.names:
                self._note_outputs(self.tree.names[module], output)

        with ExitStack() as stack:
            for module in self.tree.names if scale is None else ():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(note_outputs))
            stack.enter_context(super().watching(scale))
            yield

    def note_result(self, value: Any) -> None:
        super().note_result(value)
        self._note_outputs(ROOT, value)

    def _note_outputs(self, name: str, output: Any) -> None:
        for tensor in filter(_has_values, nested.tensors(output)):
            figures = self.outputs.setdefault(name, OutputFigures())
            with self.aside("output"):
                self._measure(figures, tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._note_gradient, figures))

    def _measure(self, figures: OutputFigures, tensor: Tensor) -> None:
        has_shadow = self.shadows.current(tensor) is not None
        exact = self.shadows.read(tensor)
        least, greatest = (float(each) for each in exact.aminmax())
        masked = least <= _SURELY_MASKED or least == torch.finfo(self.dtype).min
        figures.peak = max(figures.peak, abs(greatest), 0 if masked else abs(least))
        if has_shadow:
            compared = compare(tensor.contiguous()[None], exact.contiguous()[None], False)
            figures.error = max(figures.error, relative_error(compared[0].tolist()))
        elif not greatest < math.inf:
            figures.error = math.inf

    def _note_gradient(self, figures: OutputFigures, gradient: Tensor | None) -> None:
        if gradient is not None and _has_values(gradient):
            with self.aside("output"):
                exact = self.shadows.read(gradient)
                tiny = (exact != 0) & (exact.abs() < torch.finfo(self.dtype).tiny)
                share = float((tiny & (gradient == 0)).sum()) / max(int(exact.count_nonzero()), 1)
                figures.underflow = max(figures.underflow or 0.0, share)


def _has_values(tensor: Tensor) -> bool:
    """Inside `vmap` and its kin a tensor has none of its own."""
    transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_plain(tensor) and can_overflow(tensor) and not transformed
