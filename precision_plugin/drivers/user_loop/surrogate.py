"""Replay the model calls behind a loss that the user computed.

The user's code cannot be run again, but the calls can. Given the gradient of the loss for each
output, sum(output * gradient) has the same backward through the model as the loss has. Those
gradients are noted as the one real backward passes by.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from precision_plugin.base import error_kinds, nested
from precision_plugin.base.parallel import local
from precision_plugin.drivers.user_loop.calls import LoopCall
from precision_plugin.drivers.user_loop.loss_graph import Gradients, LossGraph, Output
from precision_plugin.numerics.finite import is_finite
from precision_plugin.numerics.gradients import host_copy
from precision_plugin.replay.replay import MicroBatch

Autocast = Callable[[], AbstractContextManager[Any]]

_LOW_SCALES = (2.0**-12, 2.0**-24)
"""A summed loss overflows half unless it is scaled down."""


class SurrogateLoss:
    """The gradients of one loss for the outputs of its calls, and micro-batches made from them."""

    def __init__(
        self, graph: LossGraph, autocast: Autocast, backward: Callable[[Tensor], object]
    ) -> None:
        self._graph: LossGraph | None = graph
        self._autocast, self._backward = autocast, backward
        self._scale = 1.0
        self._scaled: dict[Output, Tensor] = {}
        self._unscaled: list[Gradients] = []
        """The same with no scaling, and perhaps scaled down. Only a diagnosis reads them."""
        self.calls = graph.calls
        self.covers_the_loss = not (graph.weights or graph.chained)
        """Whether replays of the calls give every gradient that the loss gives."""
        self.leaves: list[Tensor] = []
        """Inputs that stand for the outputs of earlier calls, in the latest replay."""

    @contextmanager
    def noting(self, loss: Tensor, scale: float, may_need_less: bool) -> Iterator[None]:
        """Run the backward of `loss * scale` in this. `may_need_less` is than a scale of 1."""
        graph, self._graph, self._scale = self._graph, None, scale
        assert graph is not None
        may_overflow = (scale != 1 or may_need_less) and any(
            each.is_half for each in graph.outputs.values()
        )
        if may_overflow or not graph.complete:  # the scaled gradients would then tell nothing
            for low in (1.0, *_LOW_SCALES) if may_need_less else (1.0,):
                self._unscaled += filter(None, [_differentiate(graph, loss, low)])
        hooks = [
            edge.node.register_prehook(partial(self._note, output, edge.output_nr))
            for edge, output in graph.outputs.items()
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def is_usable(self, call: LoopCall | None = None) -> bool:
        """Whether the gradients for the outputs of this call, or of all, are finite."""
        calls = self.calls if call is None else [call]
        return all(_all_finite(self._best(each).outputs.values()) for each in calls)

    @property
    def is_known_unscaled(self) -> bool:
        """Whether anything shows what the outputs' gradients would be at a lower scale."""
        return bool(self._unscaled) or self.is_usable()

    @property
    def fails_in_users_code(self) -> bool:
        """Whether the user's own part of the graph is known to fail, whatever the scale."""
        return bool(self._unscaled) and not any(map(_is_sound, self._unscaled))

    def micro_batch(self, call: LoopCall, for_real: bool = False) -> MicroBatch:
        """The gradients of one that is not `for_real` stay on their rank."""
        module = call.ddp if for_real and call.ddp is not None else call.module
        args, kwargs, gradients = call.args, call.kwargs, partial(self._gradients, call)

        def forward() -> Tensor | None:
            cut_args, cut_kwargs = nested.map_tensors(self._cut, (args, kwargs))
            with self._autocast():
                outputs = list(nested.tensors(module(*cut_args, **cut_kwargs)))
            terms = [
                (torch.where(grad != 0, outputs[position], 0).float() * grad).sum()
                for position, grad in gradients().items()
            ]
            return sum(terms[1:], terms[0]) if terms else None

        backward = self._backward
        return MicroBatch(forward, call.inputs, call.restore_rng, backward, backward, call.restore)

    def _note(self, output: Output, number: int, gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[number]) is not None:
            self._scaled[output] = _kept(gradient)

    def _gradients(self, call: LoopCall) -> dict[int, Tensor]:
        """Return the unscaled gradients for a call's outputs, by position."""
        with _disable_current_modes():  # a trace must not take this for the user's work
            best = self._best(call)
            return {
                output.position: gradient.to(output.device).float() / best.scale
                for output, gradient in best.outputs.items()
            }

    def _best(self, call: LoopCall) -> Gradients:
        """Return those of the real backward if they are finite, or else those at a lower scale."""
        real = Gradients(self._scale, self._scaled, [])
        own = [gradient for output, gradient in self._scaled.items() if output.call is call]
        if self._unscaled and not (own and _all_finite(own)):
            real = next(filter(_is_sound, self._unscaled), self._unscaled[0])
        return Gradients(real.scale, {o: g for o, g in real.outputs.items() if o.call is call}, [])

    def _cut(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is None:
            return tensor
        self.leaves.append(tensor.detach().requires_grad_())
        return self.leaves[-1].clone()  # the call may edit its input in place


def _differentiate(graph: LossGraph, loss: Tensor, scale: float) -> Gradients | None:
    try:
        found = graph.differentiate(loss, scale)
    except Exception as error:  # the real backward will say so, if it is not just our doing
        if not error_kinds.is_survivable(error):
            raise
        return None
    if found is None:
        return None
    outputs = {output: _kept(gradient) for output, gradient in found.outputs.items()}
    return Gradients(scale, outputs, list(map(_kept, found.weights)))


def _kept(gradient: Tensor) -> Tensor:
    """Copy it, since the backward may edit it. One the size of the logits waits on the host."""
    return gradient.detach().clone() if gradient.numel() == 1 else host_copy(gradient)


def _is_sound(found: Gradients) -> bool:
    """Gradients that are finite only because they have all underflowed are not."""
    tensors = [*found.outputs.values(), *found.weights]
    return _all_finite(tensors) and (found.scale == 1 or any(local(t).any() for t in tensors))


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(map(is_finite, tensors))
