"""Which origins each non-finite tensor has inherited, worked out from a record of ops."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin.base.model import ModelTree
from precision_plugin.base.nested import tensors
from precision_plugin.base.parallel import local
from precision_plugin.diagnosis.readings import Reading
from precision_plugin.diagnosis.sites import Site
from precision_plugin.numerics.finite import can_overflow
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.wrappers import cast
from precision_plugin.replay.origin import Kind, Origin

_MAX_ORIGINS = 8
_MAX_ROWS = 8
_LONGEST_CHECK = 12
"""An exception within this many ops of a use of a non-finite value is taken to be about it."""
_RECEIVED = Origin(Kind.RECEIVED)
_WORKSPACES = frozenset({"reserve", "workspace"})
"""Arguments that a forward laid out for its own dtype, as a fused RNN's does."""


@dataclass
class Op:
    """One op that has run. With no `func`, `outputs` are values that crossed a boundary."""

    site: Site
    inputs: Sequence[Reading] = ()
    outputs: Sequence[Reading] = ()
    func: Any = None
    args: Any = ()
    kwargs: Any = None


class Provenance:
    """Each non-finite tensor carries its origins along. Views share them, by storage."""

    def __init__(self, tree: ModelTree) -> None:
        self._origins = WeakIdKeyDictionary()
        self.sent: dict[Origin, None] = {}
        """Those of all that went into a collective and was not finite, in order."""
        self._last_used: list[Origin] = []
        self._ops_since = 0
        self._weights = {
            local(tensor).untyped_storage()._cdata: name
            for name, tensor in (tree.parameters | tree.buffers()).items()
            if can_overflow(tensor)
        }

    def of(self, readings: Iterable[Reading]) -> list[Origin]:
        """Return the origins of those that are not finite, the likeliest cause first."""
        marked = (each for each in readings if self._known(each) and each.is_bad)
        return _ranked(origin for each in marked for origin in self._known(each))

    def just_used(self) -> list[Origin]:
        """Return the origins of a non-finite value that one of the last few ops was given."""
        return self._last_used if self._ops_since <= _LONGEST_CHECK else []

    def add_fields(self, fields: Iterable[tuple[str, Tensor]]) -> None:
        readings = [(field, Reading(tensor)) for field, tensor in fields]
        Reading.fetch_all(each for _, each in readings)
        for field, each in readings:
            if each.is_bad:
                kind = Kind.MASK if each.only_minus_inf else Kind.INPUT
                self._mark(each, [Origin(kind, field=field, rows=_bad_rows(each.tensor))])

    def add_ops(self, ops: Sequence[Op]) -> None:
        """This takes two host reads: all the outputs, and then the inputs that matter."""
        ops = [_without_logsumexp(op) for op in ops]
        Reading.fetch_all(each for op in ops for each in op.outputs)
        spoilt = {each.storage for op in ops for each in op.outputs if each.is_bad}
        Reading.fetch_all(
            each
            for op in ops
            for each in op.inputs
            if each.storage in spoilt or self._known(each) or any(o.is_bad for o in op.outputs)
        )
        for op in ops:
            if op.func is None:
                self._account_for(op.outputs, op.site)
            else:
                self._follow(op)

    def add_collective(
        self, sent: Sequence[Origin], touched: Iterable[Reading], as_sum: Origin | None
    ) -> None:
        """Its result may still be on its way, so is not read. Anything bad in it was sent, unless
        it is a sum in half, which may overflow by itself.
        """
        self.sent |= dict.fromkeys(sent)
        origins = [*(sent or filter(None, [as_sum])), _RECEIVED]
        for each in touched:
            if each.storage is not None:
                self._origins[each.storage] = list(dict.fromkeys(origins))

    def _follow(self, op: Op) -> None:
        is_opaque = not hasattr(op.func, "overloadpacket")
        name = op.func.name() if is_opaque else op.func.overloadpacket.__name__
        known = [self._known(each) for each in op.inputs]
        if name == "copy_" and _RECEIVED in known[0] and not known[-1]:
            return  # gloo delivers a result from a buffer of its own
        self._ops_since += 1
        if (used := self.of(op.inputs)) and used[0].kind < Kind.MASK:
            self._last_used, self._ops_since = used, 0
        if not (bad := [each for each in op.outputs if each.is_bad]):
            return
        # What a copy overwrites may be uninitialised memory, which can hold anything.
        self._account_for(op.inputs[1:] if name == "copy_" else op.inputs, op.site)
        origins, dtype = self.of(op.inputs), bad[0].tensor.dtype
        if not origins and is_opaque:
            kind = Kind.OVERFLOW if dtype in HALF else Kind.INVALID
            origins = [origin_at(kind, op.site, name, dtype=dtype)]
        elif not origins:
            origins = [_born(op, dtype)]
        elif any(each.has_nan for each in bad) and not any(each.has_nan for each in op.inputs):
            origins = [*origins, origin_at(Kind.MIXED, op.site, name, dtype=dtype)]
        for each in bad:
            self._mark(each, origins)

    def _account_for(self, readings: Iterable[Reading], site: Site) -> None:
        """Give an origin to each non-finite tensor that no op was seen to make."""
        for each in readings:
            if each.storage is not None and each.is_bad and not self._known(each):
                field = self._weights.get(each.storage._cdata)
                kind = Kind.MASK if field and each.only_minus_inf else Kind.UNSEEN
                self._mark(
                    each, [origin_at(kind, site, None, dtype=each.tensor.dtype, field=field)]
                )

    def _known(self, reading: Reading) -> list[Origin]:
        known: list[Origin] = [] if reading.storage is None else self._origins.get(reading.storage)
        return known or []

    def _mark(self, reading: Reading, origins: list[Origin]) -> None:
        self._origins[reading.storage] = _ranked(origins)


def origin_at(kind: Kind, site: Site, op: str | None, **details: Any) -> Origin:
    in_backward = site.node is not None
    op = site.node or op
    return Origin(kind, site.module, op, site.location, in_backward=in_backward, **details)


def _born(op: Op, dtype: torch.dtype) -> Origin:
    """Describe an op that made a non-finite result from finite tensors."""
    func, args, kwargs = op.func, op.args, op.kwargs
    born = partial(origin_at, site=op.site, op=func.overloadpacket.__name__, dtype=dtype)
    if any(isinstance(value, float) and math.isinf(value) for value in (*args, *kwargs.values())):
        return born(Kind.MASK)
    if dtype not in HALF:
        return born(Kind.INVALID)
    if not _can_run_again_in_fp32(func):
        return born(Kind.OVERFLOW)
    try:
        wide_args, wide_kwargs = cast((args, kwargs), HALF, torch.float32)
        if wide_kwargs.get("dtype") in HALF:
            wide_kwargs = {**wide_kwargs, "dtype": torch.float32}
        magnitude = float(next(tensors(func(*wide_args, **wide_kwargs))).abs().max())
    except Exception:  # no room, or no fp32 kernel: Triton and Python wrappers raise what they like
        return born(Kind.OVERFLOW)
    finite = math.isfinite(magnitude)
    return born(Kind.OVERFLOW, magnitude=magnitude) if finite else born(Kind.INVALID)


def _can_run_again_in_fp32(func: Any) -> bool:
    if func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags:
        return False
    return _WORKSPACES.isdisjoint(each.name for each in func._schema.arguments)


def _without_logsumexp(op: Op) -> Op:
    """Leave out what fused attention saves for its backward, which has infinities on purpose.

    The efficient kernel pads it with +inf to a multiple of 32, and others mark masked rows so.
    """
    if (schema := getattr(op.func, "_schema", None)) is None or "attention" not in schema.name:
        return op
    for argument, value in zip(schema.arguments, op.args, strict=False):
        if argument.name == "logsumexp":
            saved = Reading(value).storage
            return replace(op, inputs=[each for each in op.inputs if each.storage is not saved])
    saves_one = any("logsumexp" in each.name.replace("_", "") for each in schema.returns)
    return replace(op, outputs=op.outputs[:1]) if saves_one else op


def _ranked(origins: Iterable[Origin]) -> list[Origin]:
    return sorted(dict.fromkeys(origins), key=lambda origin: origin.kind)[:_MAX_ORIGINS]


def _bad_rows(tensor: Tensor) -> tuple[int, ...]:
    if not tensor.ndim:
        return ()
    finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
    return tuple((~finite).nonzero().flatten()[:_MAX_ROWS].tolist())
