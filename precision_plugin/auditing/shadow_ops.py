"""Compute the shadow of one op."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from precision_plugin.auditing import constants, discrete, fused_rnn
from precision_plugin.auditing.attention import shadow_attention
from precision_plugin.auditing.call_stack import OpPlace
from precision_plugin.auditing.op_kinds import OpFacts, OpKind
from precision_plugin.auditing.recorder import FigureRecorder
from precision_plugin.auditing.shadows import FLOATS, Shadows, wide
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import HALF

aten = torch.ops.aten

_TESTS_FOR_OVERFLOW = frozenset({"isinf", "isposinf", "isnan"})
_GATED_BY_SECOND_ARGUMENT = frozenset(
    {"threshold_backward", "hardtanh_backward", "leaky_relu_backward"}
)
_SLOW_AVERAGE = 5
"""BatchNorm's statistics stall more than 10% off if its momentum is under this many epsilons."""


@dataclass(slots=True)
class OpCall:
    """One op of the real pass."""

    func: Any
    facts: OpFacts
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: OpPlace
    inputs: list[Tensor]
    """Those of its tensors that have ordinary memory."""
    kind: OpKind
    """As in `facts`, or OPAQUE if this call of it cannot be shadowed."""
    has_shadows: bool = False
    updated: list[Tensor] = field(default_factory=list)
    """The tensors that it writes in place, whose shadows have been written too."""
    exact: Any = None

    @property
    def named(self) -> dict[str, Any]:
        return self.facts.bind(self.args, self.kwargs)


def tensors_in(values: Any) -> list[Tensor]:
    """Flatten an op's arguments or results, which nest only lists and tuples."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [t for each in values if type(each) is not int for t in tensors_in(each)]
    return []


class ShadowOps:
    """Does the fp32 side of each op: `before` the real one for what it overwrites, else `after`."""

    def __init__(self, shadows: Shadows, recorder: FigureRecorder, dtype: torch.dtype) -> None:
        self.shadows, self.recorder, self.dtype = shadows, recorder, dtype

    def before(self, op: OpCall) -> None:
        call, source = op.place.call, op.inputs[0] if op.inputs else None
        passes_through = op.kind is OpKind.CAST and _widens(op)
        for tensor in op.inputs:
            if (shadow := self.shadows.current(tensor)) is not None:
                op.has_shadows = True
                if not passes_through:
                    self.recorder.note_use(tensor, shadow, call)
        if not passes_through:
            self.recorder.note_call(call)
        if constants.looks_at_dtype(op.place.code) or _tests_for_overflow(op):
            self.recorder.hiding.add(call)
        if op.kind is OpKind.BATCH_NORM and self._is_worth_it(op, []):
            self._batch_norm(op)
        elif op.kind is OpKind.RNN_BACKWARD and self._is_worth_it(op, []):
            op.exact = fused_rnn.shadow_rnn_backward(op.func, op.named, self.shadows.read)
        elif "c10d" in op.func.namespace:
            self.shadows.leave_room_outside_torch()
        elif op.facts.written and op.kind is OpKind.ARITHMETIC and source is not None:
            self._in_place(op, source)
        if op.facts.written and not op.updated:
            self.forget_written(op)

    def after(self, op: OpCall, result: Any) -> None:
        call, outputs = op.place.call, [each for each in tensors_in(result) if is_plain(each)]
        replaces = op.facts.name == "copy" and op.inputs and _fills_storage(op.inputs[0])
        self.recorder.dependence.pass_on(op.inputs[1:] if replaces else op.inputs, outputs)
        for tensor in op.updated:
            self.shadows.written(tensor, call)
            self._note_range(op, tensor, self.shadows.read(tensor))
        if op.kind is OpKind.BATCH_NORM:
            exact = op.exact
        elif op.kind is OpKind.RNN_BACKWARD:
            result, exact = fused_rnn.gradients_in(result), op.exact
        elif op.kind is OpKind.OPAQUE or op.facts.written or not self._is_worth_it(op, outputs):
            return
        else:
            exact = self._compute(op, result, outputs)
        for real, shadow in zip(_as_sequence(result), _as_sequence(exact), strict=False):
            if isinstance(real, Tensor) and real.dtype in FLOATS and shadow is not None:
                self._note_range(op, real, shadow)
                self.shadows.keep(real, shadow, call)

    def forget_written(self, op: OpCall) -> None:
        named = op.named
        for tensor in filter(is_plain, tensors_in([named.get(key) for key in op.facts.written])):
            self.shadows.forget(tensor)

    def _is_worth_it(self, op: OpCall, outputs: list[Tensor]) -> bool:
        """Whether the shadow could differ from the real result, and there is room to compute it."""
        rounds = op.kind not in (OpKind.MOVE, OpKind.SELECTION) and (
            any(each.dtype in HALF for each in outputs or op.inputs)
        )
        if not (op.has_shadows or rounds or self._arguments(op) is not op.args):
            return False
        widened = [t for t in op.inputs if t.dtype in HALF and self.shadows.find(t) is None]
        if not self.shadows.has_room(sum(each.numel() for each in (*widened, *outputs))):
            raise ShadowTooLarge
        return True

    def _compute(self, op: OpCall, result: Any, outputs: list[Tensor]) -> Any:
        if op.kind is OpKind.CAST:
            return self._cast(op, result)
        if op.kind is OpKind.SELECTION:
            return self._selection(op, outputs)
        if op.kind is OpKind.ATTENTION:
            return shadow_attention(op.named, result, self.shadows.read, op.facts.name)
        if op.kind is OpKind.DROPOUT:
            source, rate, training = op.args
            gain = 1 if training is False else 1 / (1 - rate) if rate < 1 else 0
            return self.shadows.read(source) * result[1] * gain
        if op.kind is OpKind.COMPARISON:
            if op.has_shadows and not op.place.call.backward and not _tests_for_overflow(op):
                self._note_choices(op, result, discrete.tally_comparison(result, self._run(op)))
            return None
        if not any(each.dtype in FLOATS for each in outputs):
            return None
        exact = self._run(op)
        return discrete.without_near_ties(result, exact) if op.kind is OpKind.STEP else exact

    def _run(self, op: OpCall, target: Tensor | None = None) -> Any:
        """Run the op itself on shadows. An in-place op writes to `target`."""
        name, given = op.facts.name, self._arguments(op)
        args = (
            [*map(self._widen, given)] if target is None else [target, *map(self._widen, given[1:])]
        )
        if name in ("_softmax", "_log_softmax"):
            args[2] = False  # half_to_float
        elif name in _GATED_BY_SECOND_ARGUMENT:
            args[1] = given[1].to(wide(given[1].dtype))  # which units were on is control flow
        elif name == "cudnn_batch_norm_backward":
            source, upstream, *statistics, eps, _ = args
            wanted = [True] * 3
            return aten.native_batch_norm_backward(upstream, source, *statistics, True, eps, wanted)
        return op.func(*args, **{key: self._widen(value) for key, value in op.kwargs.items()})

    def _arguments(self, op: OpCall) -> tuple[Any, ...]:
        if op.place.call.backward:
            return op.args
        return constants.as_in_fp32(op.facts.name, op.args, op.place.code, self.dtype)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.shadows.read(value)
        if isinstance(value, list | tuple):
            return [self._widen(each) for each in value]
        return wide(value) if isinstance(value, torch.dtype) else value

    def _in_place(self, op: OpCall, target: Tensor) -> None:
        if target.dtype in FLOATS and self._is_worth_it(op, []):
            shadow = self.shadows.writable(target, op.place.call, op.has_shadows)
            if shadow is not None:
                self._run(op, shadow)
                op.updated.append(target)

    def _cast(self, op: OpCall, result: Tensor) -> Tensor | None:
        """The shadow of a cast is its source."""
        source, call = op.inputs[0], op.place.call
        shadow = self.shadows.find(source)
        if result.device != source.device and op.kwargs.get("non_blocking"):
            return None  # the values may not have arrived
        if result.dtype not in FLOATS:
            if shadow and not (result.dtype == torch.bool or result.is_complex() or call.backward):
                exact = self.shadows.read(source).to(result.device)
                self._note_choices(op, result, discrete.tally_integer_cast(result, exact))
            return None
        if shadow is None and source.dtype == result.dtype:
            return None
        # A cast to fp32 adds no error, so its values are still those of their maker.
        maker = shadow.maker if shadow and _widens(op) else call
        if self.shadows.share(result, source, maker):
            if shadow is not None:
                self._note_range(op, result, self.shadows.read(result))
        else:
            exact = self._run(op)
            self._note_range(op, result, exact)
            self.shadows.keep(result, exact, maker)
        return None

    def _selection(self, op: OpCall, outputs: list[Tensor]) -> Tensor | None:
        scores, indices = self.shadows.read(op.inputs[0]), outputs[-1]
        if not scores.ndim:
            return None
        tally = discrete.tally_selection(op.facts.name, op.named, scores, indices)
        if tally is not None and not op.place.call.backward:
            self._note_choices(op, indices, tally)
        return discrete.selected_values(op.named, scores, indices) if len(outputs) > 1 else None

    def _batch_norm(self, op: OpCall) -> None:
        """It writes its running statistics, though its schema does not say so."""
        training, momentum, eps = op.args[5:8]
        statistics = []
        for real in op.args[3:5]:
            shadow = None
            if real is not None and training:
                if real.dtype in HALF and momentum < _SLOW_AVERAGE * torch.finfo(real.dtype).eps:
                    shadow = self.shadows.writable(real, op.place.call, op.has_shadows)
                if shadow is None:
                    self.shadows.forget(real)
                    shadow = real.to(wide(real.dtype), copy=True)
                else:
                    op.updated.append(real)
            statistics.append(self._widen(real) if shadow is None else shadow)
        operands = self._widen(op.args[:3])
        op.exact = aten.native_batch_norm(*operands, *statistics, training, momentum, eps)

    def _note_range(self, op: OpCall, real: Tensor, exact: Tensor) -> None:
        if real.dtype == torch.float16 and op.kind is not OpKind.MOVE and real.numel():
            self.recorder.note_range(op.place, op.facts.name, real, exact)

    def _note_choices(self, op: OpCall, chosen: Tensor, tally: discrete.Tally) -> None:
        if tally.total:
            self.recorder.note_choices(op.place, op.facts.name, chosen, tally)


class ShadowTooLarge(Exception):
    """One op would take more than half of the budget."""


def _widens(op: OpCall) -> bool:
    return op.kwargs.get("dtype") in (torch.float32, torch.float64)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _tests_for_overflow(op: OpCall) -> bool:
    if op.kind is not OpKind.COMPARISON:
        return op.facts.name in _TESTS_FOR_OVERFLOW
    first, second = op.args[:2]
    return second is first or (isinstance(second, float) and math.isinf(second))


def _as_sequence(result: Any) -> Any:
    return result if isinstance(result, list | tuple) else [result]
