"""Watch one real pass, and compute beside it what fp32 would have given."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from precision_plugin.auditing.call_stack import CallStack, OpPlace, made_by_compiled_code
from precision_plugin.auditing.half_buffers import HalfBuffers
from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.op_kinds import OpKind, facts_of
from precision_plugin.auditing.recorder import FigureRecorder
from precision_plugin.auditing.shadow_ops import OpCall, ShadowOps, ShadowTooLarge, tensors_in
from precision_plugin.auditing.shadows import Shadows, default_budget
from precision_plugin.base import nested
from precision_plugin.base.error_kinds import is_out_of_memory
from precision_plugin.base.model import ModelTree, parent_of
from precision_plugin.numerics.finite import can_overflow, is_plain
from precision_plugin.replay.dispatch import OpMode, run_as_asked

T = TypeVar("T")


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
        self._recorder = FigureRecorder()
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
            results = [t for t in nested.tensors(value) if is_plain(t) and can_overflow(t)]
            self._saw_compiled |= made_by_compiled_code(results)
            training = any(tensor.requires_grad for tensor in results)
            for tensor in results:
                self._recorder.note_result(tensor, tensor.requires_grad or not training)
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

    def aside(self, label: str) -> "_Aside":
        """Return a context for the audit's own work, which no mode sees and which never raises."""
        return _Aside(self, label)

    def run_real(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return run_as_asked(func, args, kwargs)

    def _on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op, ready = None, False
        if not self._closed:
            with self.aside(func.__name__):
                if (op := self._describe(func, args, kwargs)) is not None:
                    self._ops.before(op)
                    ready = True
        if op is not None and not ready:
            op.kind, op.updated = OpKind.OPAQUE, []
            with self.aside(func.__name__):
                self._ops.forget_written(op)
        result = self._run_with_room(func, args, kwargs, op)
        if op is not None:
            with self.aside(func.__name__):
                self._ops.after(op, result)
        return result

    def _run_with_room(self, func: Any, args: Any, kwargs: Any, op: OpCall | None) -> Any:
        """If the real op runs out of memory, free the shadows and try it again."""
        try:
            return self.run_real(func, args, kwargs)
        except Exception as error:
            with self._lock:
                if op is not None:
                    op.exact = None
                    self._ops.forget_written(op)
                if not (is_out_of_memory(error) and self.shadows.shrink()):
                    raise
        return self.run_real(func, args, kwargs)

    def _describe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OpCall | None:
        """Return None if there is nothing to do for this op."""
        facts, place = facts_of(func), self._stack.locate()
        if facts.kind is OpKind.VIEW and place.leaf is None:
            return None
        tensors = tensors_in([*args, *kwargs.values()])
        inputs = [tensor for tensor in tensors if is_plain(tensor)]
        if any(map(_is_float8, tensors)):
            self._float8[place.call.module] = None
        if place.leaf is not None:
            self._take_gradient(place, inputs)
        self._saw_compiled |= place.compiled
        ordinary = len(inputs) == len(tensors) and not any(map(_is_exotic, inputs))
        seen = ordinary and place.leaf is None and not place.compiled
        kind = facts.kind if seen else OpKind.OPAQUE
        return OpCall(func, facts, args, kwargs, place, inputs, kind)

    def _take_gradient(self, place: OpPlace, inputs: list[Tensor]) -> None:
        """Measure a gradient on its way into `.grad`, before anything adds to it or reduces it."""
        for tensor in inputs:
            if (shadow := self.shadows.current(tensor)) is not None and shadow.maker.backward:
                owner = self._owners.get(id(place.leaf), shadow.maker.module)
                self._recorder.note_weight_gradient(owner, tensor, shadow)
                self.shadows.forget(tensor)


class _Aside:
    """See `ShadowPass.aside`. It is entered twice for each op, so it is no generator."""

    def __init__(self, shadow: ShadowPass, label: str) -> None:
        self._shadow, self._label = shadow, label

    def __enter__(self) -> None:
        self._shadow._lock.acquire()
        self._guards: tuple[Any, ...] = (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._AutoDispatchBelowAutograd(),
            torch._C._DisableAutocast(),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        if isinstance(error, Exception):
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            too_large = isinstance(error, ShadowTooLarge)
            self._shadow._skipped[self._label] = "over the budget" if too_large else reason
            if is_out_of_memory(error):
                self._shadow.shadows.shrink()
        self._shadow._lock.release()
        return isinstance(error, Exception)


class _ShadowMode(OpMode):
    """Hands each op to a `ShadowPass`."""

    def __init__(self, shadow: ShadowPass) -> None:
        super().__init__()
        self._shadow = shadow

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function that is first called under this mode stays eager."""
        return True

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._shadow._on_op(func, args, kwargs)


def _is_float8(tensor: Tensor) -> bool:
    narrow = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1
    return narrow or "Float8" in type(tensor).__name__


def _is_exotic(tensor: Tensor) -> bool:
    return tensor.is_complex() or tensor.is_neg() or _is_float8(tensor)
