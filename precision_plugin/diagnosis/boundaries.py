"""Sample every tensor that enters or leaves a module, so that two runs can be compared."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin import nested
from precision_plugin.isolation.undo import is_metric
from precision_plugin.model import ROOT, ModelTree
from precision_plugin.numerics.finite import can_overflow, extremes, is_plain
from precision_plugin.numerics.wrappers import in_mixed_precision

_SAMPLE = 4096
_MASKED = -1e4
"""Masks are filled with this or less. How much less often depends on the dtype."""
_SURELY_MASKED = -1e8
_SHORTEST_ROW = 8
_BLANK = 0.02
"""A row of zeros is no accident of rounding if it should reach this share of the peak."""


class Frame(NamedTuple):
    """One call of a module."""

    module: str
    call: int


TOP = Frame(ROOT, -1)
"""The user's code around the model."""


class Boundary(NamedTuple):
    """One tensor, handed down as an argument or back as a result."""

    giver: Frame
    taker: Frame
    position: int
    is_result: bool


@dataclass
class Sample:
    """What is kept of a tensor, in host memory."""

    shape: torch.Size
    values: Tensor
    least: float
    greatest: float
    faintest: float
    """The least norm of a row, where the rows may be tokens. Otherwise NaN."""
    gradient: Tensor | None = None

    @property
    def peak(self) -> float:
        """The largest magnitude, leaving out a mask's fill."""
        return max(abs(self.greatest), abs(self.least) if self.least > _SURELY_MASKED else 0)

    @property
    def is_sound(self) -> bool:
        """Whether it has no NaN and no infinity other than a mask's."""
        return self.greatest < math.inf and (self.least > -math.inf or self.shape.numel() > 1)

    def error_against(self, exact: "Sample") -> float:
        """Return the relative error, which is infinite if only this one overflowed."""
        if exact.is_sound and not self.is_sound:
            return math.inf
        if self.least == -math.inf and exact.least > _SURELY_MASKED:
            return math.inf
        if self.faintest == 0 and exact.faintest > _BLANK * exact.peak:
            return 1.0  # a norm that overflows on one token in a thousand would escape the sample
        kept = exact.values.isfinite()
        if exact.least <= _MASKED:
            kept &= torch.maximum(self.values, exact.values) > _MASKED
        own, other = self.values[kept].double(), exact.values[kept].double()
        # A scalar, such as a loss, may well pass through zero.
        size = max(float(other.norm()), 1.0 if self.shape.numel() == 1 else 0.0)
        return float((own - other).norm()) / size if size else 0.0


Recording = dict[Boundary, Sample]
"""In the order in which the tensors were handed over."""


class Recorder:
    def __init__(self, tree: ModelTree) -> None:
        self.tree = tree
        self.recording: Recording = {}
        self.outside_autocast: set[str] = set()
        """Modules that the user's code calls with autocast off."""
        self._stack = [TOP]
        self._calls: Counter[str] = Counter()
        self._positions: dict[tuple[int, torch.device], Tensor] = {}

    @property
    def frame(self) -> Frame:
        return self._stack[-1]

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self.tree.names:
                if not (isinstance(module, torch.jit.ScriptModule) or is_metric(module)):
                    enter = module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    hooks.enter_context(enter)
                    hooks.enter_context(module.register_forward_hook(self._exit, always_call=True))
            yield

    def finish(self, result: Any) -> None:
        self._note(TOP, TOP, result, is_result=True)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        name = self.tree.names[module]
        caller, called = self.frame, Frame(name, self._calls[name])
        self._calls[name] += 1
        self._stack.append(called)
        if not in_mixed_precision(self.tree.device.type):
            self.outside_autocast.add(name)
        self._note(caller, called, (args, kwargs), is_result=False)

    def _exit(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.frame != TOP and self.frame.module == self.tree.names[module]:
            called = self._stack.pop()
            self._note(called, self.frame, output, is_result=True)

    def _note(self, giver: Frame, taker: Frame, values: Any, is_result: bool) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for position, tensor in enumerate(nested.tensors(values)):
                if is_plain(tensor) and can_overflow(tensor) and not _is_transformed(tensor):
                    sample = Sample(tensor.shape, self._pick(tensor), *_figures(tensor))
                    self.recording[Boundary(giver, taker, position, is_result)] = sample
                    if is_result and tensor.grad_fn is not None and torch.is_grad_enabled():
                        tensor.register_hook(partial(self._note_gradient, sample))

    def _note_gradient(self, sample: Sample, gradient: Tensor | None) -> None:
        if gradient is not None and is_plain(gradient):
            sample.gradient = self._pick(gradient)

    def _pick(self, tensor: Tensor) -> Tensor:
        """Take the same elements in every run, at a stride that falls in step with no dimension."""
        count, tensor = tensor.numel(), tensor.detach()
        if count > _SAMPLE:
            if (key := (count, tensor.device)) not in self._positions:
                golden = range(int(count * 0.618034), count)
                stride = next(each for each in golden if math.gcd(each, count) == 1)
                self._positions[key] = torch.arange(_SAMPLE, device=tensor.device) * stride % count
            tensor = tensor.take(self._positions[key])
        return tensor.to("cpu", torch.float32, copy=True).flatten()


def errors(
    recording: Recording, exact: Recording, only: Iterable[Boundary] | None = None
) -> dict[Boundary, float]:
    """Compare the tensors that both runs have."""
    return {
        each: recording[each].error_against(exact[each])
        for each in only or recording
        if each in recording and each in exact and exact[each].shape == recording[each].shape
    }


def _figures(tensor: Tensor) -> tuple[float, float, float]:
    tensor = tensor.detach()
    least, greatest = extremes(tensor).tolist()
    has_rows = tensor.ndim in (2, 3) and tensor.shape[-1] >= _SHORTEST_ROW
    faintest = float(torch.linalg.vector_norm(tensor, dim=-1).min()) if has_rows else math.nan
    return least, greatest, faintest


def _is_transformed(tensor: Tensor) -> bool:
    """Inside `vmap` and its kin a tensor has no values of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)
