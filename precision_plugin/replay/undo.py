"""Capture what a forward changes besides its output, so that an attempt leaves no trace.

Each function returns an `Undo`, which may be called any number of times.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.numerics.finite import has_memory, is_plain
from precision_plugin.replay import generators, rnn_dropout

Undo = Callable[[], None]


def nothing() -> None:
    """The `Undo` of no change."""


def chain_undo(*undos: Undo) -> Undo:
    def undo() -> None:
        for each in undos:
            each()

    return undo


def capture_rng(
    devices: Sequence[torch.device],
    rnns: Sequence[nn.Module] = (),
    may_rewind: Callable[[str], bool] | None = None,
) -> Undo:
    """`rnns` are those with dropout, which cuDNN draws from a state of its own."""
    undo = partial(generators.set_states, devices, generators.get_states(devices), may_rewind)
    return chain_undo(undo, *rnn_dropout.capture(rnns)) if rnns else undo


def unless_drawn_from(undo_rng: Undo, devices: Sequence[torch.device]) -> Undo:
    """Return `undo_rng`, but to do nothing if any generator moves between now and then.

    Whoever moved it may have been drawing data, and would be given the same samples again.
    """
    states = generators.get_states(devices)
    return lambda: undo_rng() if generators.same(states, generators.get_states(devices)) else None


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
