"""Follow non-finite values, op by op, from where they are born to where they do harm.

The first non-finite op is often innocent: T5 takes a harmless log(0) in its position buckets, and
masks hold -inf on purpose. So each non-finite tensor carries its origins along, and only those that
reach the loss or a gradient are reported.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin.diagnosis.modes import OpMode
from precision_plugin.diagnosis.origin import Kind, Origin
from precision_plugin.diagnosis.sites import Site, Sites, raised_inside_torch
from precision_plugin.model import ModelTree
from precision_plugin.nested import tensors
from precision_plugin.numerics.finite import can_overflow, is_finite, is_plain
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.wrappers import cast
from precision_plugin.parallel import local

_MAX_ORIGINS = 8
_MAX_ROWS = 8
_LONGEST_CHECK = 12
"""An exception within this many ops of a use of a non-finite value is taken to be about it."""
_UNINITIALISED = ("empty", "new_empty", "resize")
_RECEIVED = Origin(Kind.RECEIVED)


class Trace(OpMode):
    """Watches one replay. It reads every op's output on the host, so it is slow."""

    def __init__(self, tree: ModelTree) -> None:
        super().__init__()
        self.sites = Sites(tree, self._check_boundary)
        self.overflows: list[Origin] = []
        """Every half op that overflowed, harmful or not."""
        self._origins = WeakIdKeyDictionary()  # by storage, so that views share them
        self._last_used: list[Origin] = []
        """The origins of the latest non-finite value that an op was given."""
        self._ops_since = 0
        self._raised: tuple[BaseException, Site, str] | None = None
        self._looking = False
        self._weights = {
            local(tensor).untyped_storage()._cdata: name
            for name, tensor in (tree.parameters | tree.buffers()).items()
            if can_overflow(tensor)
        }

    @contextmanager
    def watching(self, fields: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
        """Trace one micro-batch, whose tensors are `fields`."""
        for field, tensor in fields:
            if _is_bad(tensor := _values(tensor)):
                kind = Kind.MASK if _only_minus_inf(tensor) else Kind.INPUT
                self._mark(tensor, [Origin(kind, field=field, rows=_bad_rows(tensor))])
        # On CUDA the backward would run on another thread, and number its nodes apart.
        with torch.autograd.set_multithreading_enabled(False), self.sites.following(), self:
            yield

    def watch_custom_functions(self, loss: Tensor) -> None:
        """Check what each hand-written backward returns, since its kernels may be invisible."""
        seen, pending = set(), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                if isinstance(node, BackwardCFunction):
                    node.register_hook(partial(self._check_node, self.sites.of_node(node)))

    def origins_of(self, results: Iterable[Tensor]) -> list[Origin]:
        """Return the origins that reach `results`, the likeliest cause first."""
        bad = [tensor for tensor in map(_values, results) if _is_bad(tensor)]
        return _ranked(o for t in bad for o in self._known(t))

    def origins_of_error(self, error: BaseException) -> list[Origin]:
        """Where an assert or a solver refuses a NaN, the NaN's origin is to blame."""
        is_a_check = isinstance(error, AssertionError | ArithmeticError | RuntimeError | ValueError)
        if is_a_check and self._last_used and self._ops_since <= _LONGEST_CHECK:
            by_torch = raised_inside_torch(error)
            return [replace(each, refused_by_torch=by_torch) for each in self._last_used]
        site, op = self.sites.of_error(error), None
        if self._raised is not None and self._raised[0] is error:
            _, site, op = self._raised
        message = f"{type(error).__name__}: {error}".partition("\n")[0]
        return [_origin(Kind.RAISED, site, op, message=message)]

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._looking:
            return func(*args, **kwargs)
        site, op = self.sites.current(), func.overloadpacket.__name__
        if func.is_view or op.startswith(_UNINITIALISED) or op == "_unsafe_view":
            return func(*args, **kwargs)
        inputs = [_values(tensor) for tensor in tensors((args, kwargs))]
        in_place = func._schema.is_mutable
        if "c10d" in func.namespace:
            return self._communicate(func, args, kwargs, inputs)
        if op == "copy_" and _RECEIVED in self._known(inputs[0]) and not self._known(inputs[-1]):
            return func(*args, **kwargs)  # gloo delivers a result from a buffer of its own
        written = [_values(tensor) for tensor in tensors(kwargs.get("out"))]
        inputs = inputs if not written else [t for t in inputs if all(t is not w for w in written)]
        self._note_use(inputs)
        inherited = self._inherit(inputs, site) if in_place else None
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._raised = error, site, op
            raise
        outputs = written if result is None else result
        if bad := [tensor for tensor in map(_values, tensors(outputs)) if _is_bad(tensor)]:
            origins, had_nan = inherited or self._inherit(inputs, site)
            if not origins:
                origins = [_born(func, args, kwargs, bad[0], site)]
                self.overflows += origins if origins[0].kind is Kind.OVERFLOW else []
            elif not had_nan and any(tensor.isnan().any() for tensor in bad):
                origins = [*origins, _origin(Kind.MIXED, site, op, dtype=bad[0].dtype)]
            for tensor in bad:
                self._mark(tensor, origins)
        return result

    def on_opaque_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        site, result = self.sites.current(), func(*args, **kwargs)
        for tensor in filter(_is_bad, map(_values, tensors(result))):
            origins, _ = self._inherit([_values(each) for each in tensors((args, kwargs))], site)
            kind = Kind.OVERFLOW if tensor.dtype in HALF else Kind.INVALID
            self._mark(tensor, origins or [_origin(kind, site, func.name(), dtype=tensor.dtype)])
        return result

    def _communicate(self, func: Any, args: Any, kwargs: Any, inputs: Sequence[Tensor]) -> Any:
        """The result may still be on its way, so it is not read. Anything bad in it was sent."""
        sent = (origin for tensor in filter(_is_bad, inputs) for origin in self._known(tensor))
        origins = list(dict.fromkeys([*_ranked(sent), _RECEIVED]))
        result = func(*args, **kwargs)
        for tensor in (*inputs, *map(_values, tensors(result))):
            self._origins[tensor.untyped_storage()] = origins
        return result

    def _note_use(self, inputs: Sequence[Tensor]) -> None:
        marked = (t for t in inputs if is_plain(t) and self._known(t) and _is_bad(t))
        origins = _ranked(origin for tensor in marked for origin in self._known(tensor))
        self._ops_since += 1
        if origins and origins[0].kind < Kind.MASK:
            self._last_used, self._ops_since = origins, 0

    def _known(self, tensor: Tensor) -> list[Origin]:
        origins: list[Origin] = self._origins.get(tensor.untyped_storage(), [])
        return origins

    def _inherit(self, inputs: Sequence[Tensor], site: Site) -> tuple[list[Origin], bool]:
        """Return the origins of the inputs, and whether any holds a NaN."""
        bad = [tensor for tensor in inputs if _is_bad(tensor)]
        for tensor in bad:
            self._account_for(tensor, site)
        origins = [o for tensor in bad for o in self._origins[tensor.untyped_storage()]]
        return origins, any(tensor.isnan().any() for tensor in bad)

    def _account_for(self, tensor: Tensor, site: Site) -> None:
        """Give an origin to a non-finite tensor that no op was seen to make."""
        storage = tensor.untyped_storage()
        if storage not in self._origins:
            field = self._weights.get(storage._cdata)
            kind = Kind.MASK if field and _only_minus_inf(tensor) else Kind.UNSEEN
            self._mark(tensor, [_origin(kind, site, None, dtype=tensor.dtype, field=field)])

    def _check_boundary(self, values: Any, site: Site | None = None) -> None:
        self._looking = True
        try:
            with torch.no_grad():
                for tensor in filter(_is_bad, map(_values, tensors(values))):
                    self._account_for(tensor, site or self.sites.current())
        finally:
            self._looking = False

    def _check_node(self, site: Site, grad_inputs: Any, grad_outputs: Any) -> None:
        self._check_boundary(grad_inputs, site)

    def _mark(self, tensor: Tensor, origins: list[Origin]) -> None:
        self._origins[tensor.untyped_storage()] = _ranked(origins)


def _born(func: Any, args: Any, kwargs: Any, result: Tensor, site: Site) -> Origin:
    """Describe an op that made a non-finite result from finite tensors."""
    born = partial(_origin, site=site, op=func.overloadpacket.__name__, dtype=result.dtype)
    if any(isinstance(value, float) and math.isinf(value) for value in (*args, *kwargs.values())):
        return born(Kind.MASK)
    if result.dtype not in HALF:
        return born(Kind.INVALID)
    if func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags:
        return born(Kind.OVERFLOW)  # it cannot be run again to find out
    wide_args, wide_kwargs = cast((args, kwargs), HALF, torch.float32)
    if wide_kwargs.get("dtype") in HALF:
        wide_kwargs = {**wide_kwargs, "dtype": torch.float32}
    try:
        magnitude = float(next(tensors(func(*wide_args, **wide_kwargs))).abs().max())
    except RuntimeError:  # no fp32 kernel, or no room
        return born(Kind.OVERFLOW)
    finite = math.isfinite(magnitude)
    return born(Kind.OVERFLOW, magnitude=magnitude) if finite else born(Kind.INVALID)


def _origin(kind: Kind, site: Site, op: str | None, **details: Any) -> Origin:
    in_backward = site.node is not None
    op = site.node or op
    return Origin(kind, site.module, op, site.location, in_backward=in_backward, **details)


def _ranked(origins: Iterable[Origin]) -> list[Origin]:
    return sorted(dict.fromkeys(origins), key=lambda origin: origin.kind)[:_MAX_ORIGINS]


def _values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else local(tensor)


def _is_bad(tensor: Tensor) -> bool:
    return (can_overflow(tensor) or tensor.is_complex()) and not is_finite(tensor)


def _only_minus_inf(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool(tensor.max() < math.inf)


def _bad_rows(tensor: Tensor) -> tuple[int, ...]:
    if not tensor.ndim:
        return ()
    finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
    return tuple((~finite).nonzero().flatten()[:_MAX_ROWS].tolist())
