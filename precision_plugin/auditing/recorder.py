"""Note the figures of a pass as it runs, and turn them into a `Measurement` when asked."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from precision_plugin.auditing.call_stack import OpPlace
from precision_plugin.auditing.discrete import Tally
from precision_plugin.auditing.distance import Readings, relative_error
from precision_plugin.auditing.measurement import (
    Cast,
    Handover,
    Measurement,
    ModuleCall,
    Overflow,
    Underflow,
    WeightGradient,
    WrongChoices,
)
from precision_plugin.auditing.peaks import Peaks
from precision_plugin.auditing.shadows import Shadow, layout_of

_FP16_LIMIT = torch.finfo(torch.float16).max
_PRODUCTS = frozenset({"mm", "addmm", "convolution"})
"""Minus infinity from these is an overflow. From other ops it is most often a mask."""


class _OpReading(NamedTuple):
    place: OpPlace
    op: str
    start: int
    time: int


class _Choice(NamedTuple):
    reading: _OpReading
    total: int
    evidence: float
    bit: int


class Dependence:
    """Which tensors were computed from which others.

    A marked tensor has a bit of its own, which every op passes on to its outputs.
    """

    def __init__(self) -> None:
        self._bits: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._count = 0
        self.has_marks = False
        """Until it has, there is nothing to pass on."""

    def mark(self, tensor: Tensor) -> int:
        bit, self._count = 1 << self._count, self._count + 1
        self.has_marks = True
        self._bits[tensor.untyped_storage()] = self.of([tensor]) | bit
        return bit

    def of(self, tensors: Iterable[Tensor]) -> int:
        """Return the bits of all the marked tensors that these depend on."""
        bits = 0
        for tensor in tensors:
            bits |= self._bits.get(tensor.untyped_storage(), 0)
        return bits

    def pass_on(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        bits = self.of(inputs)
        for tensor in outputs:
            if bits:
                self._bits[tensor.untyped_storage()] = bits
            else:
                self._bits.pop(tensor.untyped_storage(), None)

    def clear(self) -> None:
        self._bits.clear()


class FigureRecorder:
    """Keeps each figure on its device, with the index at which it will be read."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dependence = Dependence()
        self.hiding: set[ModuleCall] = set()
        """Calls that test for infinity, or look at the dtype."""
        self._readings = Readings(torch.finfo(dtype).tiny)
        self.peaks = Peaks(self._readings, dtype)
        self._timeline: list[ModuleCall] = []
        self._handovers: list[tuple[ModuleCall, ModuleCall | None, int, int]] = []
        self._gradients: dict[str, list[tuple[ModuleCall, int, int]]] = defaultdict(list)
        self._ranges: list[_OpReading] = []
        self._gradient_ranges: list[int] = []
        self._gradient_comparisons: list[int] = []
        self._choices: list[_Choice] = []
        self._casts: dict[Cast, int] = {}
        self._updates: dict[str, int] = {}
        self._results: list[tuple[int, bool]] = []
        self._result_bits = 0

    @property
    def _now(self) -> int:
        return len(self._timeline) - 1

    def note_call(self, call: ModuleCall) -> None:
        if not self._timeline or self._timeline[-1] != call:
            self._timeline.append(call)

    def note_use(self, tensor: Tensor, shadow: Shadow, taker: ModuleCall | None) -> None:
        """Measure a tensor when it is first used outside the call that made it."""
        if taker is not None:
            saved_for_backward = taker.backward and not shadow.maker.backward
            if taker == shadow.maker or saved_for_backward or taker in shadow.takers:
                return
            shadow.takers += (taker,)
        self._handovers.append((shadow.maker, taker, self._measure(tensor, shadow), self._now))

    def note_weight_gradient(self, module: str, gradient: Tensor, shadow: Shadow) -> None:
        self._gradients[module].append((shadow.maker, self._measure(gradient, shadow), self._now))

    def note_range(self, place: OpPlace, op: str, real: Tensor, exact: Tensor) -> None:
        """Note the extremes of an op's fp16 output."""
        if place.call.backward:
            self._gradient_ranges.append(self._readings.add(real.aminmax()))
        else:
            index = self._readings.add([*real.aminmax(), *exact.aminmax()])
            self._ranges.append(_OpReading(place, op, index, self._now))

    def note_choices(self, place: OpPlace, op: str, chosen: Tensor, tally: Tally) -> None:
        reading = _OpReading(place, op, self._readings.add([tally.wrong]), self._now)
        bit = self.dependence.mark(chosen)
        self._choices.append(_Choice(reading, tally.total, tally.evidence, bit))

    def note_cast(self, cast: Cast) -> None:
        self._casts.setdefault(cast, self._now)

    def note_update(self, buffer: str, due: Tensor, lost: Tensor) -> None:
        self._updates[buffer] = self._readings.add([due, lost])

    def note_result(self, tensor: Tensor, trains: bool) -> None:
        """`trains` is false for a figure such as accuracy, whose choices do no harm."""
        self._results.append((self._readings.add(tensor.aminmax()), tensor.numel() > 1))
        self._result_bits |= self.dependence.of([tensor]) if trains else 0

    def fill(self, into: Measurement) -> None:
        values = self._readings.read()
        into.timeline, into.casts = list(self._timeline), dict(self._casts)
        into.result_is_finite = all(
            values[index + 1] < math.inf and (may_be_masked or values[index] > -math.inf)
            for index, may_be_masked in self._results
        )
        into.handovers = [
            Handover(giver, taker, relative_error(values[i : i + 4]), time, values[i + 1])
            for giver, taker, i, time in self._handovers
        ]
        for module, gradients in self._gradients.items():
            # Weights and biases are pooled, since the true gradient of a bias may be zero.
            distance, size = (math.hypot(*(values[i + k] for _, i, _ in gradients)) for k in (0, 1))
            giver, _, time = gradients[-1]
            error = relative_error([distance, size, 0, 0])
            into.weight_gradients[module] = WeightGradient(giver, error, time)
        peaks = [abs(each) for index in self._gradient_ranges for each in values[index : index + 2]]
        errors = [gradient.error for gradient in into.weight_gradients.values()]
        into.gradients_are_finite = all(map(math.isfinite, errors))
        into.largest_gradient = max(filter(math.isfinite, peaks), default=0.0)
        into.peaks = self.peaks.by_module(values)
        if self._gradients and into.gradients_are_finite:
            counts = (sum(values[i + k] for i in self._gradient_comparisons) for k in (2, 3))
            into.underflow = Underflow(*counts)
        into.overflows = [found for each in self._ranges if (found := self._overflow(each, values))]
        into.choices = self._wrong_choices(values)
        into.lost_updates = {
            name: values[index + 1] / values[index]
            for name, index in self._updates.items()
            if values[index]
        }
        into.has_idle_updates = len(into.lost_updates) < len(self._updates)

    def _measure(self, tensor: Tensor, shadow: Shadow) -> int:
        if shadow.reading is None:
            layout, is_gradient = shadow.layout, shadow.maker.backward
            real = tensor if layout_of(tensor) == layout else tensor.as_strided(*layout)
            shadow.reading = self._readings.add_comparison(real, shadow.values, is_gradient)
            if is_gradient:
                self._gradient_comparisons.append(shadow.reading)
        return shadow.reading

    def _overflow(self, reading: _OpReading, values: list[float]) -> Overflow | None:
        place, op, index, time = reading
        least, greatest, exact_least, exact_greatest = values[index : index + 4]
        upward = greatest == math.inf and exact_greatest < math.inf
        downward = least == -math.inf and exact_least > -math.inf and op in _PRODUCTS
        magnitude = max(exact_greatest if upward else 0, -exact_least if downward else 0)
        if magnitude < _FP16_LIMIT / 2:
            return None  # if there is an infinity, an input brought it
        hidden = place.call in self.hiding or not upward
        return Overflow(place.call, op, place.location, magnitude, hidden, time)

    def _wrong_choices(self, values: list[float]) -> dict[str, WrongChoices]:
        """Pool the calls of each line, and return the worst line of each module."""
        lines: dict[tuple[str, str, str | None], list[_Choice]] = defaultdict(list)
        for choice in self._choices:
            if choice.bit & self._result_bits:
                place = choice.reading.place
                lines[place.call.module, choice.reading.op, place.location].append(choice)
        worst: dict[str, WrongChoices] = {}
        for (module, op, location), choices in lines.items():
            if sum(each.evidence for each in choices) >= 1:
                wrong = sum(values[each.reading.start] for each in choices)
                share = wrong / sum(each.total for each in choices)
                if module not in worst or share > worst[module].share:
                    worst[module] = WrongChoices(op, location, share, choices[0].reading.time)
        return worst
