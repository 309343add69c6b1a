"""Compute the shadow of one op."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precision_plugin.auditing import constants, discrete, fused_rnn
from precision_plugin.auditing.attention import shadow_attention
from precision_plugin.auditing.call_stack import OpPlace
from precision_plugin.auditing.measurement import Cast
from precision_plugin.auditing.op_kinds import TESTS_FOR_OVERFLOW, OpFacts, OpKind
from precision_plugin.auditing.recorder import FigureRecorder
from precision_plugin.auditing.shadows import FLOATS, Shadows, wide
from precision_plugin.base.meshes import is_functional_collective
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import HALF

aten = torch.ops.aten

_SOFTMAXES = frozenset({"_softmax", "_log_softmax"})
_GATED_BY_SECOND_ARGUMENT = frozenset(
    {"threshold_backward", "hardtanh_backward", "leaky_relu_backward"}
)
_SCALARS = frozenset({int, float, bool, type(None)})
_SEQUENCES = (list, tuple)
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
    is_special: bool
    """As in `facts`, or True if this call of it cannot be shadowed."""
    has_shadows: bool = False
    updated: tuple[Tensor, ...] = ()
    """The tensors that it writes in place, whose shadows have been written too."""
    exact: Any = None

    @property
    def named(self) -> dict[str, Any]:
        return self.facts.bind(self.args, self.kwargs)

    def leave_unshadowed(self) -> None:
        self.kind, self.is_special, self.updated = OpKind.OPAQUE, True, ()


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Flatten an op's arguments or results, which nest only lists and tuples."""
    found = []
    for value in values:
        if type(value) in _SCALARS:  # `isinstance` is slow to say that one is no tensor
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


class ShadowOps:
    """Does the fp32 side of each op: `before` the real one for what it overwrites, else `after`."""

    def __init__(self, shadows: Shadows, recorder: FigureRecorder, dtype: torch.dtype) -> None:
        self.shadows, self.recorder, self.dtype = shadows, recorder, dtype
        self.excused: Container[Cast] = ()
        """Casts whose rounding the shadow takes on too, so that it counts as no error."""

    def before(self, op: OpCall) -> None:
        """Measure the inputs that other modules made, and shadow what the op will overwrite."""
        call, code = op.place.call, op.place.code
        passes_through = op.is_special and op.kind is OpKind.CAST and _widens(op)
        for tensor in op.inputs:
            if (shadow := self.shadows.current(tensor)) is not None:
                op.has_shadows = True
                if not passes_through and shadow.maker != call:
                    self.recorder.note_use(tensor, shadow, call)
        if not passes_through:
            self.recorder.note_call(call)
        if code is not None and constants.looks_at_dtype(code):
            self.recorder.hiding.add(call)
        if op.is_special and op.kind is not OpKind.CAST:
            self._before_special(op)

    def after(self, op: OpCall, result: Any) -> None:
        """Make the shadows of the op's results."""
        if isinstance(result, Tensor):
            outputs = [result] if is_plain(result) else []
        else:
            outputs = [*filter(is_plain, tensors_in([result]))]
        if outputs and not op.place.call.backward:
            self.recorder.peaks.note(op.place, op.facts.name, op.kind, op.inputs, outputs[0])
        if self.recorder.dependence.has_marks:
            replaces = op.facts.name == "copy" and op.inputs and _fills_storage(op.inputs[0])
            self.recorder.dependence.pass_on(op.inputs[1:] if replaces else op.inputs, outputs)
        if op.is_special:
            self._after_special(op, result, outputs)
        elif _has_dtype(outputs, FLOATS) and self._is_worth_it(op, outputs):
            self._keep(op, result, self._run(op))

    def forget_written(self, op: OpCall) -> None:
        named = op.named
        for tensor in filter(is_plain, tensors_in(map(named.get, op.facts.written))):
            self.shadows.forget(tensor)

    def _before_special(self, op: OpCall) -> None:
        if _tests_for_overflow(op):
            self.recorder.hiding.add(op.place.call)
        if op.kind is OpKind.BATCH_NORM and self._is_worth_it(op, []):
            self._batch_norm(op)
        elif op.kind is OpKind.RNN_BACKWARD and self._is_worth_it(op, []):
            op.exact = fused_rnn.shadow_rnn_backward(op.func, op.named, self.shadows.read)
        elif op.facts.is_collective:
            self._before_collective(op)
        elif op.facts.written and op.kind is OpKind.ARITHMETIC and op.inputs:
            self._in_place(op, op.inputs[0])
        if op.facts.written and not op.updated:
            self.forget_written(op)

    def _before_collective(self, op: OpCall) -> None:
        """A shadow ends here, so a split layer's output is measured before it is summed."""
        if is_functional_collective(op.func) and not op.place.call.backward:
            for tensor in op.inputs:
                shadow = self.shadows.find(tensor)
                if shadow is not None and shadow.maker == op.place.call:
                    self.recorder.note_use(tensor, shadow, None)
        self.shadows.leave_room_outside_torch()

    def _after_special(self, op: OpCall, result: Any, outputs: list[Tensor]) -> None:
        for tensor in op.updated:
            self.shadows.written(tensor, op.place.call)
            if tensor.dtype is torch.float16:
                self._note_range(op, tensor, self.shadows.read(tensor))
        if op.kind is OpKind.CAST:
            if self._is_worth_it(op, outputs):
                self._cast(op, result)
        elif op.kind is OpKind.BATCH_NORM:
            self._keep(op, result, op.exact)
        elif op.kind is OpKind.RNN_BACKWARD:
            self._keep(op, fused_rnn.gradients_in(result), op.exact)
        elif op.kind is not OpKind.OPAQUE and not op.facts.written:  # noqa: SIM102
            if self._is_worth_it(op, outputs):
                self._keep(op, result, self._compute(op, result, outputs))

    def _keep(self, op: OpCall, real: Any, exact: Any) -> None:
        """Each of `real` and `exact` is one result, or a sequence of them."""
        if isinstance(real, Tensor) and isinstance(exact, Tensor):
            if real.dtype in FLOATS:
                if real.dtype is torch.float16:
                    self._note_range(op, real, exact)
                self.shadows.keep(real, exact, op.place.call)
        elif isinstance(real, _SEQUENCES) or isinstance(exact, _SEQUENCES):
            for pair in zip(_as_sequence(real), _as_sequence(exact), strict=False):
                self._keep(op, *pair)

    def _is_worth_it(self, op: OpCall, outputs: list[Tensor]) -> bool:
        """Whether the shadow could differ from the real result, and there is room to compute it."""
        could_differ = (
            op.has_shadows
            or (op.facts.can_round and _has_dtype(outputs or op.inputs, HALF))
            or self._arguments(op) is not op.args
        )
        if could_differ and not self.shadows.has_room(sum(map(Tensor.numel, op.inputs + outputs))):
            # Only now is it worth finding out which inputs need no memory.
            widened = [t for t in op.inputs if t.dtype in HALF and self.shadows.find(t) is None]
            if not self.shadows.has_room(sum(map(Tensor.numel, widened + outputs))):
                raise ShadowTooLarge
        return could_differ

    def _compute(self, op: OpCall, result: Any, outputs: list[Tensor]) -> Any:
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
        if not _has_dtype(outputs, FLOATS):
            return None
        exact = self._run(op)
        return discrete.without_near_ties(result, exact) if op.kind is OpKind.STEP else exact

    def _run(self, op: OpCall, target: Tensor | None = None) -> Any:
        """Run the op itself on shadows. An in-place op writes to `target`."""
        name, given = op.facts.name, self._arguments(op)
        args = self._widened(given) if target is None else [target, *self._widened(given[1:])]
        if name in _SOFTMAXES:
            args[2] = False  # half_to_float
        elif name in _GATED_BY_SECOND_ARGUMENT:
            args[1] = given[1].to(wide(given[1].dtype))  # which units were on is control flow
        elif name == "cudnn_batch_norm_backward":
            source, upstream, *statistics, eps, _ = args
            wanted = [True] * 3
            return aten.native_batch_norm_backward(upstream, source, *statistics, True, eps, wanted)
        if kwargs := op.kwargs:
            kwargs = dict(zip(kwargs, self._widened(kwargs.values()), strict=True))
        return op.func.op(*args, **kwargs)

    def _arguments(self, op: OpCall) -> tuple[Any, ...]:
        if op.place.call.backward:
            return op.args
        return constants.as_in_fp32(op.facts.name, op.args, op.place.code, self.dtype)

    def _widened(self, values: Iterable[Any]) -> list[Any]:
        """Return an op's arguments as a run in fp32 would have them."""
        widened = []
        for value in values:
            if type(value) in _SCALARS:
                pass
            elif isinstance(value, Tensor):
                value = self.shadows.read(value)
            elif isinstance(value, _SEQUENCES):
                value = self._widened(value)
            elif isinstance(value, torch.dtype):
                value = wide(value)
            widened.append(value)
        return widened

    def _in_place(self, op: OpCall, target: Tensor) -> None:
        if target.dtype in FLOATS and self._is_worth_it(op, []):
            shadow = self.shadows.writable(target, op.place.call, op.has_shadows)
            if shadow is not None:
                self._run(op, shadow)
                op.updated = (target,)

    def _cast(self, op: OpCall, result: Tensor) -> None:
        """The shadow of a cast is its source."""
        source, call = op.inputs[0], op.place.call
        shadow = self.shadows.find(source)
        if op.kwargs.get("non_blocking") and result.device != source.device:
            return  # the values may not have arrived
        if result.dtype not in FLOATS:
            if shadow and not (result.dtype == torch.bool or result.is_complex() or call.backward):
                exact = self.shadows.read(source).to(result.device)
                self._note_choices(op, result, discrete.tally_integer_cast(result, exact))
            return
        if shadow is None and source.dtype is result.dtype:
            return
        if (cast := _own_cast_to_half(op, result)) is not None:
            self.recorder.note_cast(cast)
            if cast in self.excused:
                rounding = (result - source).nan_to_num_(0, 0, 0)  # a mask is not rounded
                self.shadows.keep(result, self.shadows.read(source) + rounding, call)
                return
        # A cast to fp32 adds no error, so its values are still those of their maker.
        maker = shadow.maker if shadow and _widens(op) else call
        if not self.shadows.share(result, source, shadow, maker):
            exact = self._run(op)
            if result.dtype is torch.float16:
                self._note_range(op, result, exact)
            self.shadows.keep(result, exact, maker)
        elif shadow is not None and result.dtype is torch.float16:
            self._note_range(op, result, self.shadows.read(result))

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
        statistics: list[Tensor | None] = []
        for real in op.args[3:5]:
            shadow = None
            if real is not None and training:
                if real.dtype in HALF and momentum < _SLOW_AVERAGE * torch.finfo(real.dtype).eps:
                    shadow = self.shadows.writable(real, op.place.call, op.has_shadows)
                if shadow is None:
                    self.shadows.forget(real)
                    shadow = real.to(wide(real.dtype), copy=True)
                else:
                    op.updated += (real,)
            statistics += self._widened([real]) if shadow is None else [shadow]
        operands = self._widened(op.args[:3])
        op.exact = aten.native_batch_norm.default(*operands, *statistics, training, momentum, eps)

    def _note_range(self, op: OpCall, real: Tensor, exact: Tensor) -> None:
        """Call for an fp16 result. No other dtype has a range that matters."""
        if op.kind is not OpKind.MOVE and real.numel():
            self.recorder.note_range(op.place, op.facts.name, real, exact)

    def _note_choices(self, op: OpCall, chosen: Tensor, tally: discrete.Tally) -> None:
        if tally.total:
            self.recorder.note_choices(op.place, op.facts.name, chosen, tally)


class ShadowTooLarge(Exception):
    """One op would take more than half of the budget."""


def _has_dtype(tensors: list[Tensor], dtypes: Container[torch.dtype]) -> bool:
    for tensor in tensors:  # noqa: SIM110  `any` takes three times as long, and every op asks
        if tensor.dtype in dtypes:
            return True
    return False


def _widens(op: OpCall) -> bool:
    return op.kwargs.get("dtype") in (torch.float32, torch.float64)


def _own_cast_to_half(op: OpCall, result: Tensor) -> Cast | None:
    source, place = op.inputs[0], op.place
    if place.call.backward or not constants.may_cast(place.code):
        return None
    narrows = source.dtype is torch.float32 and result.dtype in HALF
    is_activation = source.device == result.device and not isinstance(source, torch.nn.Parameter)
    return Cast(place.call.module, place.location) if narrows and is_activation else None


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _tests_for_overflow(op: OpCall) -> bool:
    if op.kind is not OpKind.COMPARISON:
        return op.facts.name in TESTS_FOR_OVERFLOW
    first, second = op.args[:2]
    return second is first or (isinstance(second, float) and math.isinf(second))


def _as_sequence(result: Any) -> Any:
    return result if isinstance(result, _SEQUENCES) else [result]
