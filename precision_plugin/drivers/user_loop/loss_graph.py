"""Connect a loss that the user computed to the model calls that it came from.

The user's code cannot be run again, but the calls can. Given the gradient of the loss for each
output, sum(output * gradient) has the same backward through the model as the loss has.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from precision_plugin import nested
from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.replay import MicroBatch
from precision_plugin.drivers.user_loop.calls import Call
from precision_plugin.parallel import awaits_first_backward

_TAG = "precision_plugin.outputs"

Autocast = Callable[[], AbstractContextManager[Any]]


class _Output(NamedTuple):
    """One tensor that a model call returned."""

    call: Call
    position: int
    is_scalar: bool


def tag(call: Call, output: Any) -> bool:
    """Note the call on its outputs' autograd nodes, so that it lives as long as its graph."""
    tagged = False
    for position, tensor in enumerate(nested.tensors(output)):
        node: Any = tensor.grad_fn
        if node is not None and node._sequence_nr() >= call.first_node:
            outputs = node.metadata.setdefault(_TAG, {})
            outputs[tensor.output_nr] = _Output(call, position, tensor.numel() == 1)
            tagged = True
    return tagged


@dataclass
class LossGraph:
    """The ends of the user's part of a graph: model outputs, and weights that it uses itself."""

    outputs: dict[GradientEdge, _Output] = field(default_factory=dict)
    weights: list[Tensor] = field(default_factory=list)
    chained: bool = False
    """Whether a call's input needs a gradient too."""

    @classmethod
    def of(cls, loss: Tensor) -> Self:
        graph, seen = cls(), set()
        pending: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
        while pending:
            node, number = edge = pending.pop()
            if node is None or edge in seen:
                continue
            seen.add(edge)
            if (output := node.metadata.get(_TAG, {}).get(number)) is not None:
                graph.outputs[GradientEdge(node, number)] = output
                inputs = [t for _, t in output.call.inputs.fields if t.requires_grad]
                pending += [get_gradient_edge(tensor)[:2] for tensor in inputs]
                graph.chained |= bool(inputs)
            elif hasattr(node, "variable"):
                graph.weights.append(node.variable)
            else:
                pending += node.next_functions
        return graph

    @property
    def calls(self) -> list[Call]:
        return sorted({each.call for each in self.outputs.values()}, key=lambda c: c.first_node)

    @property
    def healed(self) -> bool:
        return any(output.call.healed for output in self.outputs.values())

    @property
    def complete(self) -> bool:
        """Whether each call returned its own loss, so that a replay gives the whole gradient."""
        one_each = 0 < len(self.outputs) == len(self.calls)
        scalars = all(output.is_scalar for output in self.outputs.values())
        return one_each and scalars and not self.weights and not self.chained

    def release(self) -> None:
        """Let go of the batches, even if the user keeps the loss."""
        for edge in self.outputs:
            edge.node.metadata.pop(_TAG, None)  # type: ignore[attr-defined]


@dataclass
class SurrogateLoss:
    """Makes micro-batches that replay the calls behind a loss."""

    autocast: Autocast
    backward: Callable[[Tensor], object]
    output_grads: dict[Call, dict[int, Tensor]]
    """For each call, the gradient of the loss for the outputs that it uses, by position."""
    weight_grads: list[Tensor]
    leaves: list[Tensor] = field(default_factory=list)
    """Inputs that stand for the outputs of earlier calls, in the latest replay."""

    @classmethod
    def build(
        cls,
        loss: Tensor,
        graph: LossGraph,
        autocast: Autocast,
        backward: Callable[[Tensor], object],
    ) -> Self | None:
        """Call before the backward frees the graph."""
        if not graph.outputs or any(awaits_first_backward(call.ddp) for call in graph.calls):
            return None
        own = graph.outputs.get(GradientEdge(loss.grad_fn, loss.output_nr))  # type: ignore[arg-type]
        if own is not None and graph.complete:
            return cls(autocast, backward, {own.call: {own.position: torch.ones_like(loss)}}, [])
        ends: list[Any] = [*graph.outputs, *graph.weights]
        try:
            grads = torch.autograd.grad(loss, ends, retain_graph=True, allow_unused=True)
        except RuntimeError as error:  # a reentrant checkpoint or a compiled graph may refuse
            if error_kinds.is_fatal(error):
                raise
            return None
        by_call: dict[Call, dict[int, Tensor]] = {call: {} for call in graph.calls}
        for output, grad in zip(graph.outputs.values(), grads, strict=False):
            if grad is not None:
                by_call[output.call][output.position] = grad
        return cls(
            autocast, backward, by_call, [g for g in grads[len(graph.outputs) :] if g is not None]
        )

    def micro_batch(self, call: Call, for_real: bool = False) -> MicroBatch:
        """The gradients of one that is not `for_real` stay on their rank."""
        module = call.ddp if for_real and call.ddp is not None else call.module

        def forward() -> Tensor | None:
            args, kwargs = nested.map_tensors(self._cut, (call.args, call.kwargs))
            with self.autocast():
                outputs = list(nested.tensors(module(*args, **kwargs)))
            terms = [
                (torch.where(grad != 0, outputs[position], 0).float() * grad).sum()
                for position, grad in self.output_grads[call].items()
            ]
            return sum(terms[1:], terms[0]) if terms else None

        return MicroBatch(forward, call.inputs, call.restore_rng, self.backward, self.backward)

    def _cut(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is None:
            return tensor
        self.leaves.append(tensor.detach().requires_grad_())
        return self.leaves[-1].clone()  # the call may edit its input in place
