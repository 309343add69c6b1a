"""Follow non-finite values, op by op, from where they are born to where they do harm.

The first non-finite op is often innocent: T5 takes a harmless log(0) in its position buckets, and
masks hold -inf on purpose. So each non-finite tensor carries its origins along, and only those that
reach the loss or a gradient are reported.

Under FSDP2 and ZeRO 3 a trace waits for the device after each op, so a repair is slower there.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from precision_plugin.base.meshes import is_functional_collective
from precision_plugin.base.model import ModelTree
from precision_plugin.base.nested import tensors
from precision_plugin.diagnosis.provenance import Op, Provenance, origin_at
from precision_plugin.diagnosis.readings import Reading
from precision_plugin.diagnosis.sites import Site, Sites, raised_inside_torch
from precision_plugin.numerics.device_memory import free_bytes
from precision_plugin.numerics.masters import HALF
from precision_plugin.replay.dispatch import OpMode, run_as_asked
from precision_plugin.replay.origin import Kind, Origin
from precision_plugin.replay.tensors import written_by

_UNINITIALISED = ("empty", "new_empty", "resize")
_HANDING_ON = ("_unsafe_view", "wait_tensor", "_wrap_tensor_autograd")
"""Like views, these return the memory that they were given. The last two may find it in flight."""
_MOST_OPS = 512
_MOST_BYTES = 2**26
"""For a device whose free memory is not known."""


class Trace(OpMode):
    """Watches one replay. It keeps a stretch of ops with their tensors, and reads them together.

    A stretch may hold a sixteenth of the GPU's free memory. Under FSDP and ZeRO 3 it is one op,
    since they free a weight's memory as soon as it has been used.
    """

    def __init__(self, tree: ModelTree) -> None:
        super().__init__()
        self.sites = Sites(tree)
        self._provenance = Provenance(tree)
        self._raised: tuple[BaseException, Site, str] | None = None
        self._looking = False
        self._node_hooks = ExitStack()
        """One left on its node would hold the graph and the model in a cycle that gc misses."""
        self._stretch: list[Op] = []
        self._held: set[UntypedStorage] = set()
        self._held_bytes = 0
        self._not_measured: set[UntypedStorage | None] = set()
        """Inputs that are measured only if need be, so nothing may overwrite them until then."""
        self._most_bytes = min(
            (free_bytes(each) // 16 for each in tree.devices if each.type == "cuda"),
            default=_MOST_BYTES,
        )
        self._most_ops = 1 if tree.wrappers.shards_weights else _MOST_OPS
        self._resident = {Reading(weight).storage for weight in tree.parameters.values()}

    @property
    def outside_autocast(self) -> set[str]:
        return self.sites.outside_autocast

    @property
    def sent(self) -> list[Origin]:
        return list(self._provenance.sent)

    @contextmanager
    def watching(self, fields: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
        """Trace one micro-batch, whose tensors are `fields`."""
        self._catch_up()
        self._provenance.add_fields(fields)
        # On CUDA the backward would run on another thread, and number its nodes apart.
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        with on_this_thread, self._node_hooks, self.sites.following(self._check_boundary), self:
            yield

    def watch_custom_functions(self, loss: Tensor) -> None:
        """Check what each hand-written backward returns, since its kernels may be invisible."""
        seen, pending = set(), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                if isinstance(node, BackwardCFunction):
                    check = partial(self._check_node, self.sites.of_node(node))
                    self._node_hooks.enter_context(node.register_hook(check))

    def origins_of(self, results: Iterable[Tensor]) -> list[Origin]:
        """Return the origins that reach `results`, the likeliest cause first."""
        self._catch_up()
        Reading.fetch_all(readings := _readings(list(results)))
        return self._provenance.of(readings)

    def origins_of_error(self, error: BaseException) -> list[Origin]:
        """Where an assert or a solver refuses a NaN, the NaN's origin is to blame."""
        self._catch_up()
        is_a_check = isinstance(error, AssertionError | ArithmeticError | RuntimeError | ValueError)
        if is_a_check and (used := self._provenance.just_used()):
            by_torch = raised_inside_torch(error)
            return [replace(each, refused_by_torch=by_torch) for each in used]
        site, op = self.sites.of_error(error), None
        if self._raised is not None and self._raised[0] is error:
            _, site, op = self._raised
        message = f"{type(error).__name__}: {error}".partition("\n")[0]
        return [origin_at(Kind.RAISED, site, op, message=message)]

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._looking:
            return func(*args, **kwargs)
        site, name = self.sites.current(), func.overloadpacket.__name__
        if func.is_view or name.startswith(_UNINITIALISED) or name in _HANDING_ON:
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            return self._communicate(func, args, kwargs, site)
        out = list(tensors(kwargs.get("out")))
        given = [t for t in tensors((args, kwargs)) if all(t is not each for each in out)]
        op = Op(site, _readings(given), (), func, args, kwargs)
        if written := _readings(written_by(func, args, kwargs)):
            if ({each.storage for each in written} - {None}) & self._not_measured:
                self._catch_up()
            for each in op.inputs:
                each.start()
        try:
            result = run_as_asked(func, args, kwargs)
        except Exception as error:
            self._raised = error, site, name
            self._stretch.append(op)
            raise
        op.outputs = [each.start() for each in _readings(out if result is None else result)]
        self._not_measured.update(() if written else (each.storage for each in op.inputs))
        self._add(op)
        return result

    def on_opaque_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        site, inputs = self.sites.current(), [each.start() for each in _readings((args, kwargs))]
        result = func(*args, **kwargs)
        self._add(Op(site, inputs, [each.start() for each in _readings(result)], func))
        return result

    def _communicate(self, func: Any, args: Any, kwargs: Any, site: Site) -> Any:
        self._catch_up()
        sent = self._provenance.of(inputs := _readings((args, kwargs)))
        name, as_sum = func.overloadpacket.__name__, None
        is_sum = is_functional_collective(func) and "reduce" in name
        if is_sum and (dtype := inputs[0].tensor.dtype) in HALF:
            as_sum = origin_at(Kind.RECEIVED, site, name, dtype=dtype)
        result = func(*args, **kwargs)
        self._provenance.add_collective(sent, [*inputs, *_readings(result)], as_sum)
        return result

    def _check_boundary(self, values: Any, site: Site | None = None) -> None:
        with self._out_of_sight():
            crossing = [each.start() for each in _readings(values)]
        self._add(Op(site or self.sites.current(), outputs=crossing))

    def _check_node(self, site: Site, grad_inputs: Any, grad_outputs: Any) -> None:
        self._check_boundary(grad_inputs, site)

    def _add(self, op: Op) -> None:
        self._stretch.append(op)
        for each in (*op.inputs, *op.outputs):
            if (storage := each.storage) is not None and storage not in self._resident:
                self._held_bytes += 0 if storage in self._held else storage.nbytes()
                self._held.add(storage)
        if len(self._stretch) >= self._most_ops or self._held_bytes > self._most_bytes:
            self._catch_up()

    def _catch_up(self) -> None:
        stretch, self._stretch = self._stretch, []
        self._held, self._not_measured, self._held_bytes = set(), set(), 0
        with self._out_of_sight():
            self._provenance.add_ops(stretch)

    @contextmanager
    def _out_of_sight(self) -> Iterator[None]:
        """Keep our own ops out of the trace, the graph and autocast."""
        self._looking = True
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                yield
        finally:
            self._looking = False


def _readings(values: Any) -> list[Reading]:
    return [Reading(tensor) for tensor in tensors(values)]
