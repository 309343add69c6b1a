"""Capture what a forward changes besides its output, so that an attempt leaves no trace.

Each function returns an `Undo`, which may be called any number of times.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.numerics.finite import has_memory, is_plain
from precision_plugin.replay import generators, rnn_dropout

Undo = Callable[[], None]

_buffers_of = attrgetter("_buffers")
_FOREACH_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64)
LARGEST_SAVED = 2**20
"""A larger buffer is most likely a constant table. It is saved only once seen to be written."""


def chain_undo(*undos: Undo) -> Undo:
    def undo() -> None:
        for each in undos:
            each()

    return undo


def capture_rng(devices: Sequence[torch.device], rnns: Sequence[nn.Module] = ()) -> Undo:
    """`rnns` are those with dropout, which cuDNN draws from a state of its own."""
    undo = partial(generators.set_states, devices, generators.get_states(devices))
    return chain_undo(undo, *rnn_dropout.capture(rnns)) if rnns else undo


def unless_drawn_from(undo_rng: Undo, devices: Sequence[torch.device]) -> Undo:
    """Return `undo_rng`, but to do nothing if any generator moves between now and then.

    Whoever moved it may have been drawing data, and would be given the same samples again.
    """
    states = generators.get_states(devices)
    return lambda: undo_rng() if generators.same(states, generators.get_states(devices)) else None


def capture_buffers(modules: Iterable[nn.Module]) -> Undo:
    """Capture buffers, whether a forward edits them or replaces them.

    Small ones are copied every time: BatchNorm's kernel does not bump the version counter.
    """
    slots = [(module, dict(module._buffers)) for module in filter(_buffers_of, modules)]
    if not slots:
        return chain_undo()
    unmade: list[Any] = [
        module
        for module, own in slots
        if isinstance(own.get("running_mean"), nn.UninitializedBuffer)
    ]
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for buffer in (b for _, buffers in slots for b in buffers.values()):
        if buffer is not None and is_always_saved(buffer):
            groups.setdefault((buffer.device, buffer.dtype), []).append(buffer)
    saved: list[tuple[Tensor, Tensor]] = []
    with torch.no_grad():
        for (_, dtype), group in groups.items():
            fast = dtype in _FOREACH_DTYPES
            copies = torch._foreach_mul(group, 1) if fast else [b.clone() for b in group]
            saved += zip(group, copies, strict=True)

    def undo() -> None:
        for module, buffers in slots:
            module._buffers.update(buffers)
        for norm in unmade:  # a lazy norm had no statistics to copy
            if not isinstance(norm.running_mean, nn.UninitializedBuffer):
                norm.reset_running_stats()
        for buffer, value in saved:
            overwrite(buffer, value)

    return undo


def is_always_saved(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_quantized:
        return False
    return buffer.numel() <= LARGEST_SAVED and not buffer.is_meta


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Copy in place, without invalidating a graph that has saved `tensor`."""
    with torch.inference_mode(tensor.is_inference()):
        if is_plain(tensor) and not has_memory(tensor):
            tensor.data = value.to(tensor.device, tensor.dtype, copy=True)
        elif tensor.shape == value.shape and 0 not in tensor.stride():
            tensor.data.copy_(value)
        elif tensor.shape != value.shape or not torch.equal(tensor, value.to(tensor)):
            tensor.data = value.to(tensor, copy=True)  # resized since, or an expanded view


def is_metric(module: nn.Module) -> bool:
    """Recognise a torchmetrics Metric without importing it."""
    return "_update_count" in vars(module) and "_defaults" in vars(module)


def capture_metrics(metrics: Iterable[Any]) -> Undo:
    """Capture the running state of torchmetrics metrics, which is not kept in buffers."""
    saved = [
        (metric, dict(vars(metric)), {key: _copy(getattr(metric, key)) for key in metric._defaults})
        for metric in metrics
    ]

    def undo() -> None:
        for metric, attributes, states in saved:
            vars(metric).update(attributes)
            vars(metric).update({key: _copy(state) for key, state in states.items()})

    return undo


def _copy(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)
