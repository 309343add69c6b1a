"""The largest value that each module's forward computes in half precision.

[Note: masks are not activations]
An attention mask sits at -1e4, at the dtype's limit or at minus infinity, and never grows. It is
known by where it comes from:

- a fill, such as `masked_fill` or `where`, which brings in a value that its operands lack
- a tensor that we did not see made, a cast or a multiplication, if one extreme is a usual masking
  constant and dwarfs the other
- any op on a masked tensor, for as long as its result stays large

Of a masked tensor only the other extreme counts. The scores were measured before it was applied.

Nor does an elementwise result count if it only leads into a `tanh` or a `sigmoid`, which gives the
same for infinity. GPT-2's GELU has such a cube, and is served in fp16 all the same.
"""

import math
from collections import Counter
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from precision_plugin.auditing.call_stack import OpPlace
from precision_plugin.auditing.distance import Readings
from precision_plugin.auditing.measurement import TOP, Peak
from precision_plugin.auditing.op_kinds import OpKind
from precision_plugin.numerics.masters import HALF


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLS = _names("""
    masked_fill where fill full full_like new_full scalar_tensor index_fill index_put
    _index_put_impl scatter constant_pad_nd threshold nan_to_num
""")
_NEVER_ENLARGE = _FILLS | _names("""
    relu leaky_relu gelu silu abs neg clamp clamp_min clamp_max hardtanh maximum minimum amax amin
    max min max_pool2d_with_indices max_pool3d_with_indices
""")
_MAY_MAKE_A_MASK = _names("mul _to_copy copy")
_APPLY_A_MASK = _FILLS | _names("add sub rsub")
_PRODUCTS = _names("mm addmm bmm mv addmv dot convolution")
_SATURATING = _names("tanh sigmoid")
_ELEMENTWISE = _names("mul add pow")
_COMPUTING = (OpKind.ARITHMETIC, OpKind.CAST, OpKind.DROPOUT, OpKind.ATTENTION, OpKind.BATCH_NORM)

_LEAST_MASK = 1e3
_DWARFS = 16
_LIMITS = (torch.finfo(torch.float16).max, torch.finfo(torch.bfloat16).max)
_USUAL_MASKS = (1e4, 1e5, 1e6, 1e7, 1e8, 1e9, *_LIMITS)
_USUAL_BELOW_ZERO = (2e4, 3e4, 5e4, 6e4, 6.5e4, 2.0**14, 2.0**15)
_SURELY_MASKED = -1e8
_ROUNDING = 2**-8


@dataclass(slots=True, eq=False)
class _Range:
    """The extremes of one tensor. If it has no `op`, we did not see it made."""

    index: int
    op: str | None = None
    operands: tuple["_Range", ...] = ()
    uses: int = 0
    """By any op."""
    place: OpPlace | None = None
    """Set if the op could overflow."""
    size: float = 0.0
    is_masked: bool = False


class Peaks:
    """Reads the real results of the forward's ops, so it needs no room for a shadow."""

    def __init__(self, readings: Readings, dtype: torch.dtype) -> None:
        self._readings, self._is_bf16 = readings, dtype is torch.bfloat16
        self._ranges: list[_Range] = []
        self._by_storage: WeakKeyDictionary[UntypedStorage, _Range] = WeakKeyDictionary()

    def note(
        self, place: OpPlace, op: str, kind: OpKind, inputs: list[Tensor], result: Tensor
    ) -> None:
        for each in inputs:
            if (known := self._by_storage.get(each.untyped_storage())) is not None:
                known.uses += 1
        if not self._is_wanted(op, kind, inputs, result):
            self._by_storage.pop(result.untyped_storage(), None)  # it may have been overwritten
            return
        operands = tuple(filter(None, (self._operand(op, each) for each in _operands(op, inputs))))
        found = self._measure(result)
        found.op, found.operands = op, operands
        # Around the model, this is how a loss is scaled, and nothing there is served.
        is_loss_code = place.call == TOP and (self._is_bf16 or result.numel() == 1)
        if kind in _COMPUTING and op not in _NEVER_ENLARGE and not is_loss_code:
            found.place = place

    def by_module(self, values: list[float]) -> dict[str, Peak]:
        """Return each module's peak, in the order of the pass."""
        peaks: dict[str, Peak] = {}
        harmless = self._saturated()
        for each in self._ranges:
            far, near = sorted(values[each.index : each.index + 2], key=abs, reverse=True)
            each.size, each.is_masked = abs(far), _is_masked(each, far, near)
            size = abs(far) if not each.is_masked else abs(near) if far * near <= 0 else 0.0
            if each.place and each.op and 0 < size < math.inf and each not in harmless:
                module = each.place.call.module
                if module not in peaks or size > peaks[module].size:
                    peaks[module] = Peak(size, each.op, each.place.location)
        return peaks

    def _saturated(self) -> set[_Range]:
        found: set[_Range] = set()
        harmless_uses: Counter[_Range] = Counter()
        for each in reversed(self._ranges):
            if each.op in _ELEMENTWISE and 0 < each.uses == harmless_uses[each]:
                found.add(each)
            if each.op in _SATURATING or each in found:
                harmless_uses.update(each.operands)
        return found

    def _is_wanted(self, op: str, kind: OpKind, inputs: list[Tensor], result: Tensor) -> bool:
        if kind is OpKind.OPAQUE or not result.numel():  # `empty` is one
            return False
        if kind is OpKind.CAST and inputs[0].device != result.device:  # it may not have arrived
            return False
        if result.dtype in HALF:
            return True
        # Autocast leaves a residual stream in fp32, but a model that is served in fp16 does not.
        return self._is_bf16 and op == "add" and any(each.dtype in HALF for each in inputs)

    def _operand(self, op: str, tensor: Tensor) -> _Range | None:
        if (known := self._by_storage.get(tensor.untyped_storage())) is not None:
            return known
        may_be_mask = tensor.is_floating_point() and not isinstance(tensor, torch.nn.Parameter)
        if may_be_mask and (op in _APPLY_A_MASK or op == "baddbmm") and tensor.numel():
            return self._measure(tensor)
        return None

    def _measure(self, tensor: Tensor) -> _Range:
        found = _Range(self._readings.add(tensor.aminmax()))
        self._ranges.append(found)
        self._by_storage[tensor.untyped_storage()] = found
        return found


def _operands(op: str, inputs: list[Tensor]) -> list[Tensor]:
    """Return the inputs whose mask would be in the result too."""
    return [] if op in _PRODUCTS else inputs[:1] if op == "baddbmm" else inputs


def _is_masked(found: _Range, far: float, near: float) -> bool:
    """`far` is the extreme that is further from zero."""
    if not abs(far) >= _LEAST_MASK:
        return False
    if any(each.is_masked for each in found.operands):
        return True
    if found.op in _FILLS:
        return all(abs(far) > each.size for each in found.operands) or _is_usual_mask(far)
    if found.op is not None and found.op not in _MAY_MAKE_A_MASK:
        return False
    stands_alone = abs(far) >= _DWARFS * abs(near) or far == near < 0
    return stands_alone and _is_usual_mask(far)


def _is_usual_mask(value: float) -> bool:
    if value <= _SURELY_MASKED:
        return True
    usual = _USUAL_MASKS + _USUAL_BELOW_ZERO if value < 0 else _USUAL_MASKS
    return any(math.isclose(abs(value), each, rel_tol=_ROUNDING) for each in usual)
