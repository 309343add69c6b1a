"""Record the user's code between the model's calls, so that it can be replayed like any other.

[Note: the tape]
In a loop of the user's own, the loss is formed by code that we cannot call. But what that code asks
of torch can be written down: each function, its arguments, and whether autocast was on. A model
call is one entry, whatever it does inside. Playing the entries under another plan gives what the
code would have computed under that plan, and runs none of the user's Python but the modules.

A tensor from outside is copied when it is first used, and a replay gets a copy of that. So a replay
edits nothing of the user's, and they may edit what they like afterwards.

What Python decided stays decided: a branch on a value, or a number that was read from a tensor. The
one exception is a dtype that was read from one, as in `x.to(y.dtype)`. A tape is given up if a
replay would differ in other ways, as with a hand-written backward or a collective.
"""

import functools
import logging
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from precision_plugin.base import error_kinds, nested, parallel
from precision_plugin.base.ranks import process_rank
from precision_plugin.base.torch_internals import (
    has_foreign_function_mode,
    in_backward,
    never_compile_from,
    next_node_number,
    runs_only_torchs_code,
    users_frame,
    values_are_out_of_reach,
)
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.wrappers import in_mixed_precision
from precision_plugin.replay.function_mode import OpenEndedMode
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.replay import MicroBatch
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo, chain_undo

_MOST_FUNCTIONS = 20_000
"""After this many the forward has evidently had no backward, and recording ends."""
_MOST_COPIED_BYTES = 64 * 2**20
"""Beyond this a tensor from outside is used as it is, and no edit of it is played again."""

_NEVER_PLAYED = frozenset({"backward", "grad.__get__", "_grad.__get__", "retain_grad"})
_EDITS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"})

Autocast = Callable[[], AbstractContextManager[Any]]

T = TypeVar("T")

MadeCall = tuple[Any, MicroBatch]
"""The output of a model call, and what puts back the state in which it was made."""

Slot = Tensor
"""An empty meta tensor, which stands for a real one wherever `nested` finds tensors."""


class _DtypeOf:
    """Stands for a dtype that the code has read from a tensor."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


class _Entry(NamedTuple):
    """One function or model call."""

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: list[Slot]
    grad_enabled: bool
    autocast: Autocast
    line: tuple[str, int] | None
    """The user's line that asked for it."""


class _Known(NamedTuple):
    slot: Slot
    requires_grad: bool


class _Outside(NamedTuple):
    """A tensor that no entry made."""

    slot: Slot
    name: str
    value: Tensor
    requires_grad: bool
    is_copy: bool


class Tape:
    """The entries of one forward, from `start` to `stop`."""

    def __init__(self, isolation: Isolation, weights: Iterable[Tensor], autocast: Autocast) -> None:
        """The gradients of `weights` are the run's. `autocast` is its context for a forward."""
        self._device_type, self._autocast = isolation.tree.device.type, autocast
        self._weights = {id(weight): weight for weight in weights}
        self._restore_rng = isolation.capture_rng()
        self._restores: list[Undo] = []
        self._entries: list[_Entry] = []
        self._known: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        self._outside: dict[int, _Outside] = {}
        """By the id of their slots."""
        self._shared_storages: set[int] = set()
        self._copied_bytes = self._functions_seen = 0
        self._dtypes_read: dict[torch.dtype, Slot] = {}
        self._mode = _Recorder(self)
        weakref.finalize(self, self._mode.turn_off)
        self._first_node = next_node_number()
        self._loss: Slot | None = None
        self.is_playable = False
        self.gives_every_gradient = True
        """Whether a replay's backward could stand for the real one."""
        self.around_functions: Callable[[Callable[[], Any]], Any] = operator.call
        """Calls each function that is recorded. An audit watches them through it."""

    @property
    def is_recording(self) -> bool:
        return self._mode.is_on

    @property
    def calls(self) -> int:
        return len(self._restores)

    def start(self) -> None:
        """Nothing is recorded under another function mode, whose exit would take ours instead."""
        if not has_foreign_function_mode():
            self.is_playable = True
            self._mode.turn_on()

    def stop(self, loss: Tensor | None = None) -> None:
        """With no `loss`, or one that no entry made, there is nothing to play."""
        self._mode.turn_off()
        if loss is not None and self.is_playable and loss in self._known:
            self._loss = self._slot_of(loss)
        self.is_playable &= self._loss is not None

    def record_call(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], make: Callable[[], MadeCall]
    ) -> Any:
        """Have `make` call a module, with the recorder out of its way, and return the output."""
        with self._mode.set_aside() as is_seen:
            arguments = self._carefully(self._with_slots, args, kwargs) if is_seen else None
            output, batch = make()
            if arguments is not None:
                self._carefully(self._add_call, module, arguments, batch, output)
            return output

    def record_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._functions_seen += 1
        if self._functions_seen == _MOST_FUNCTIONS:
            self.stop()
        arguments = self._carefully(self._before_function, function, args, kwargs)
        if arguments is None:
            return function(*args, **kwargs)
        collectives = _collectives_so_far()
        result = self.around_functions(lambda: function(*args, **kwargs))
        self.is_playable &= _collectives_so_far() == collectives
        edited = args[:1] if _is_edit(_name_of(function), kwargs) else ()
        self._carefully(self._add, function, arguments, result, edited)
        return result

    def micro_batch(self, backward: Callable[[Tensor], object]) -> MicroBatch:
        inputs = Inputs({each.name: each.value for each in self._outside.values()})
        restore = chain_undo(*reversed(self._restores))
        return MicroBatch(self._play, inputs, self._restore_rng, backward, backward, restore)

    def _play(self) -> Tensor:
        values = {
            key: (each.value.clone() if each.is_copy else each.value.detach()).requires_grad_(
                each.requires_grad
            )
            for key, each in self._outside.items()
        }

        def real(slot: Tensor) -> Tensor:
            return slot if id(slot) in self._weights else values[id(slot)]

        def resolve(argument: Any) -> Any:
            is_dtype = isinstance(argument, _DtypeOf)
            return real(argument.slot).dtype if is_dtype else nested.map_tensors(real, argument)

        for entry in self._entries:
            args = list(map(resolve, entry.args))
            kwargs = {key: resolve(each) for key, each in entry.kwargs.items()}
            with torch.set_grad_enabled(entry.grad_enabled), entry.autocast():
                result = _caller_at(entry.line)(entry.function, args, kwargs)
            values.update(zip(map(id, entry.results), nested.tensors(result), strict=False))
        return values[id(self._loss)]

    def _carefully(self, work: Callable[..., T], *args: Any) -> T | None:
        """Our bookkeeping is in the middle of the user's code, and so must never raise."""
        try:
            return work(*args) if self.is_playable else None
        except Exception as error:
            if not error_kinds.is_survivable(error):
                raise
            logging.getLogger("precision_plugin").debug("A tape was given up", exc_info=True)
            self.is_playable = False
            return None

    def _before_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return its arguments as slots, or None if it has no bearing on the loss."""
        name, tensors = _name_of(function), list(nested.tensors((args, kwargs)))
        is_ours = any(each in self._known or id(each) in self._weights for each in tensors)
        if not (is_ours or (tensors and in_mixed_precision(self._device_type))):
            return None
        if name == "dtype.__get__":
            self._dtypes_read[args[0].dtype] = self._slot_of(args[0])
            return None
        self.gives_every_gradient &= not name.startswith("register_")
        is_query = name.endswith(".__get__") and not isinstance(function(*args), Tensor)
        # What is drawn from a generator of the user's comes from outside, like their data.
        if (
            is_query
            or name in _NEVER_PLAYED
            or name.startswith("register_")
            or kwargs.get("generator")
        ):
            return None
        arguments = self._with_slots(args, kwargs)
        target = next(nested.tensors(kwargs.get("out", args[:1])), None)
        if (
            target is not None
            and _is_edit(name, kwargs)
            and _storage_of(target) in self._shared_storages
        ):
            return None
        return arguments

    def _with_slots(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        self.is_playable &= not values_are_out_of_reach(self._device_type)

        def convert(argument: Any) -> Any:
            if isinstance(argument, torch.dtype) and argument in self._dtypes_read:
                return _DtypeOf(self._dtypes_read.pop(argument))
            return nested.map_tensors(self._slot_of, argument)

        return list(map(convert, args)), {key: convert(each) for key, each in kwargs.items()}

    def _slot_of(self, tensor: Tensor) -> Slot:
        """One of the run's weights stands for itself."""
        if id(tensor) in self._weights:
            self._shared_storages.add(_storage_of(tensor))
            return tensor
        if (known := self._known.get(tensor)) is None:
            return self._take_from_outside(tensor)
        # Only a hand-written backward gives a graph to a tensor that was made with none.
        self.is_playable &= known.requires_grad or not tensor.requires_grad
        slot: Slot = known.slot
        return slot

    def _take_from_outside(self, tensor: Tensor) -> Slot:
        # What compiled code has made since the start may well have come from the model.
        node: Any = tensor.grad_fn
        if node is not None and node._sequence_nr() >= self._first_node:
            self.is_playable &= runs_only_torchs_code(node)
        value, slot = tensor.detach(), self._new_slot(tensor)
        is_copy = not is_plain(value) or self._copied_bytes + value.nbytes <= _MOST_COPIED_BYTES
        if is_copy:
            value = value.clone()
            self._copied_bytes += value.nbytes if is_plain(value) else 0
        else:
            self._shared_storages.add(_storage_of(value))
        name = f"tensor {len(self._outside)} of the loop"
        self._outside[id(slot)] = _Outside(slot, name, value, tensor.requires_grad, is_copy)
        self.gives_every_gradient &= not tensor.requires_grad
        return slot

    def _new_slot(self, tensor: Tensor) -> Slot:
        slot = torch.empty(0, device="meta")
        self._known[tensor] = _Known(slot, tensor.requires_grad)
        return slot

    def _add(self, function: Any, arguments: Any, result: Any, edited: Sequence[Any] = ()) -> None:
        for tensor in nested.tensors(edited):  # an edit may have given it a graph
            if (known := self._known.get(tensor)) is not None:
                self._known[tensor] = _Known(known.slot, tensor.requires_grad)
        results = [self._new_slot(each) for each in nested.tensors(result)]
        if results or edited:
            args, kwargs = arguments
            state = torch.is_grad_enabled(), self._autocast_now(), _users_line()
            self._entries.append(_Entry(function, args, kwargs, results, *state))

    def _add_call(self, module: nn.Module, arguments: Any, batch: MicroBatch, output: Any) -> None:
        """A graph inside an object that cannot be rebuilt would lead back into the real run."""
        plain = set(map(id, nested.tensors(batch.inputs.values)))
        self.is_playable &= all(id(t) in plain or t.grad_fn is None for _, t in batch.inputs.fields)

        def call(*args: Any, **kwargs: Any) -> Any:
            batch.restore_rng()
            with batch.inputs.as_given(), self._autocast():
                return module(*args, **kwargs)

        self._restores.append(batch.restore_state)
        self._add(call, arguments, output)

    def _autocast_now(self) -> Autocast:
        if in_mixed_precision(self._device_type):
            return self._autocast
        return partial(torch.autocast, self._device_type, enabled=False)


class _Recorder(OpenEndedMode):
    """Hands each of torch's functions to a tape."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = weakref.ref(tape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape = None if torch.compiler.is_compiling() else self._tape()
        if tape is None or not tape.is_recording or is_replaying() or in_backward():
            return func(*args, **kwargs or {})
        return tape.record_function(func, args, kwargs or {})


never_compile_from(_Recorder.__torch_function__)


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    is_property = name in ("__get__", "__set__")
    return f"{getattr(function.__self__, '__name__', '')}.{name}" if is_property else name


def _is_edit(name: str, kwargs: dict[str, Any]) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_assignment = name in _EDITS or name.endswith(".__set__")
    return is_in_place or is_assignment or "out" in kwargs or bool(kwargs.get("inplace"))


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) else id(tensor)


def _collectives_so_far() -> int:
    return 0 if process_rank() is None else parallel.collectives_so_far()


def _users_line() -> tuple[str, int] | None:
    frame = users_frame(sys._getframe())
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=1024)
def _caller_at(line: tuple[str, int] | None) -> Callable[..., Any]:
    """Return a caller whose frame is on that line, which is where a trace and an audit look."""
    caller = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
    if line is None:
        return caller
    code = caller.__code__.replace(co_filename=line[0], co_firstlineno=line[1])
    return FunctionType(code, {"__builtins__": __builtins__})
