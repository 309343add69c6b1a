"""Watch one real pass, and compute beside it what fp32 would have given.

[Note: The cost of an op]
A pass has thousands of ops, and with a small model the audit's time is all Python. So the code that
every op runs, here and in `call_stack`, `shadow_ops` and `shadows`, asks torch for each thing once,
makes no tensor that it can do without, and leaves to `op_kinds` what depends only on the op.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from precision_plugin.auditing.call_stack import CallStack, OpPlace, made_by_compiled_code
from precision_plugin.auditing.half_buffers import HalfBuffers
from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.op_kinds import OpFacts, facts_of
from precision_plugin.auditing.recorder import FigureRecorder
from precision_plugin.auditing.shadow_ops import OpCall, ShadowOps, ShadowTooLarge, tensors_in
from precision_plugin.auditing.shadows import Shadows, default_budget
from precision_plugin.base import meshes, nested
from precision_plugin.base.error_kinds import is_out_of_memory
from precision_plugin.base.model import ModelTree, parent_of
from precision_plugin.base.torch_internals import never_compile_from
from precision_plugin.numerics.finite import can_overflow, is_plain
from precision_plugin.replay.dispatch import OpMode, run_as_asked

T = TypeVar("T")

_NOT_RUN = object()
_USUAL_DTYPES = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    if not (dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1))
)


class ShadowPass:
    """Runs each op as asked, and then again on fp32 shadows of its inputs.

    The real pass gets the values that it would have got unwatched, and no error of the audit's.
    Nothing is attached to the model.

        shadow = ShadowPass(tree, torch.float16)
        loss = shadow.forward(lambda: loss_fn(batch))
        with shadow.watching(scale):
            (loss * scale).backward()
        measurement = shadow.measurement()
        shadow.close()

    Args:
        budget: The most bytes that shadows may hold. One op may work on half as much again.
    """

    def __init__(self, tree: ModelTree, dtype: torch.dtype, budget: int | None = None) -> None:
        self.tree, self.dtype = tree, dtype
        self.shadows = Shadows(default_budget(tree.device) if budget is None else budget)
        self._recorder = FigureRecorder(dtype)
        self._ops = ShadowOps(self.shadows, self._recorder, dtype)
        self._stack = CallStack(tree)
        self._owners = {id(weight): parent_of(name) for name, weight in tree.parameters.items()}
        self._buffers: HalfBuffers | None = None
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._scale: float | None = None
        self._float8: dict[str, None] = {}
        self._skipped: dict[str, str] = {}
        self._saw_compiled = self._closed = self._is_watching = False

    @contextmanager
    def watching(self, scale: float | None = None) -> Iterator[None]:
        """Watch a forward. For a backward, give the loss scale, which is 1 if there is none."""
        if self._closed:
            yield
            return
        self._scale = self._scale if scale is None else scale
        self._stack.resume()
        if self._buffers is None:
            with self.aside("buffers"):
                self._buffers = HalfBuffers(self.tree, self._recorder.dependence)
        nested_in_own, self._is_watching = self._is_watching, True
        try:
            with nullcontext() if nested_in_own else _ShadowMode(self):
                yield
        finally:
            self._is_watching = nested_in_own

    def forward(self, function: Callable[[], T]) -> T:
        """Watch `function`, and take in its result."""
        with self.watching():
            result = function()
        self.note_result(result)
        return result

    def note_result(self, value: Any) -> None:
        """Take in the loss, or the output of the outermost module."""
        with self.aside("result"):
            floats = filter(can_overflow, nested.tensors(value))
            pieces = [(whole, meshes.own_values(whole)) for whole in floats]
            results = [(whole, own) for whole, own in pieces if is_plain(own) and own.numel()]
            self._saw_compiled |= made_by_compiled_code([whole for whole, _ in results])
            training = any(whole.requires_grad for whole, _ in results)
            for whole, tensor in results:
                self._recorder.note_result(tensor, whole.requires_grad or not training)
                if (shadow := self.shadows.current(tensor)) is not None:
                    self._recorder.note_use(tensor, shadow, None)
            for change in self._buffers.changes(self.shadows) if self._buffers else ():
                self._recorder.note_update(*change)

    def measurement(self) -> Measurement:
        """Return what has been seen so far. This waits for the device."""
        found = Measurement(self.dtype, self._scale, peak_bytes=self.shadows.peak)
        with self.aside("measurement"):
            self._recorder.fill(found)
        if "measurement" in self._skipped:
            found = Measurement(self.dtype, failure=self._skipped["measurement"])
        found.ran_compiled_code, found.float8_modules = self._saw_compiled, list(self._float8)
        found.skipped_ops = dict(self._skipped)
        return found

    def pause(self) -> None:
        """Call if the user's own code runs before the backward, and so needs the memory."""
        with self.aside("pause"):
            self.shadows.park()

    def close(self) -> None:
        """Free the shadows. Ops that are still being watched only run as asked."""
        with self._lock:
            self._closed, self._buffers = True, None
            self.shadows.clear()
            self._recorder.dependence.clear()

    @contextmanager
    def aside(self, label: str) -> Iterator[None]:
        """A block of the audit's own work, which no mode sees and which never raises."""
        with self._lock:
            try:
                with (
                    torch._C.DisableTorchFunction(),
                    torch._C._DisableTorchDispatch(),
                    torch._C._AutoDispatchBelowAutograd(),
                    torch._C._DisableAutocast(),
                ):
                    yield
            except Exception as error:
                self._note_skipped(label, error)

    def run_real(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return run_as_asked(func, args, kwargs)

    def _on_op(self, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType | None) -> Any:
        facts, op = facts_of(func), None
        if not (self._closed or (facts.is_view and self._stack.can_ignore_view())):
            op = self._beside(func, self._before, func, facts, args, kwargs, caller)
        try:
            result = (
                func.op(*args, **kwargs) if facts.is_view else self.run_real(func, args, kwargs)
            )
        except Exception as error:
            if not self._make_room(op, error):
                raise
            result = _NOT_RUN
        if result is _NOT_RUN:  # outside the handler, whose traceback holds memory
            result = self.run_real(func, args, kwargs)
        if op is not None:
            self._beside(func, self._ops.after, op, result)
        return result

    def _beside(self, func: Any, work: Callable[..., T], *args: Any) -> T | None:
        """Do `work` as in `aside`, but from inside the mode, where that takes less.

        There torch has turned off autograd and autocast, and has taken our mode off its stack.
        """
        with self._lock, torch._C.DisableTorchFunction():
            try:
                if not torch._C._len_torch_dispatch_stack():
                    return work(*args)
                with torch._C._DisableTorchDispatch():
                    return work(*args)
            except Exception as error:
                self._note_skipped(func.__name__, error)
                return None

    def _before(
        self, func: Any, facts: OpFacts, args: Any, kwargs: dict[str, Any], caller: FrameType | None
    ) -> OpCall | None:
        """Do what must precede the real op. Return None if nothing need follow it."""
        place = self._stack.locate(caller)
        if facts.is_view and place.leaf is None:
            return None
        inputs, can_shadow = [], not place.compiled and place.leaf is None
        for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
            if plain := is_plain(tensor):
                inputs.append(tensor)
            if not plain or tensor.dtype not in _USUAL_DTYPES or tensor.is_neg():
                can_shadow = False
                if _is_float8(tensor):
                    self._float8[place.call.module] = None
        self._saw_compiled |= place.compiled
        op = OpCall(func, facts, args, kwargs, place, inputs, facts.kind, facts.is_special)
        if not can_shadow:
            op.leave_unshadowed()
        try:
            if place.leaf is not None:
                self._take_gradient(place, inputs)
            self._ops.before(op)
        except Exception as error:
            self._note_skipped(func.__name__, error)
            op.leave_unshadowed()
            self._ops.forget_written(op)
        return op

    def _take_gradient(self, place: OpPlace, inputs: list[Tensor]) -> None:
        """Measure a gradient on its way into `.grad`, before anything adds to it or reduces it."""
        for tensor in inputs:
            if (shadow := self.shadows.current(tensor)) is not None and shadow.maker.backward:
                owner = self._owners.get(id(place.leaf), shadow.maker.module)
                self._recorder.note_weight_gradient(owner, tensor, shadow)
                self.shadows.forget(tensor)

    def _make_room(self, op: OpCall | None, error: Exception) -> bool:
        """The real op has raised. If it ran out of memory, free the shadows for a second try."""
        with self._lock:
            if op is not None:
                op.exact = None
                self._ops.forget_written(op)
            return is_out_of_memory(error) and self.shadows.shrink()

    def _note_skipped(self, label: str, error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        self._skipped[label] = "over the budget" if isinstance(error, ShadowTooLarge) else reason
        if is_out_of_memory(error):
            self.shadows.shrink()


class _ShadowMode(OpMode):
    """Hands each op to a `ShadowPass`."""

    def __init__(self, shadow: ShadowPass) -> None:
        super().__init__()
        self._shadow = shadow

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function that is first called under this mode stays eager."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would wrap each call to keep the compiler out. The code is marked once, below."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload):  # `flex_attention` or `cond`, whose insides are unseen
            return func(*args, **kwargs or {})
        if types and meshes.has_wrapper(types):
            return NotImplemented  # see [Note: tensor parallelism]
        return self._shadow._on_op(func, args, kwargs or {}, sys._getframe().f_back)


never_compile_from(_ShadowMode.__torch_dispatch__)


def _is_float8(tensor: Tensor) -> bool:
    narrow = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1
    return narrow or "Float8" in type(tensor).__name__
