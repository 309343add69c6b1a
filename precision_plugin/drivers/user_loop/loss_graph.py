"""Connect a loss that the user computed to the model calls that it came from."""

from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from precision_plugin.base import nested
from precision_plugin.base.torch_internals import runs_only_torchs_code
from precision_plugin.drivers.user_loop.calls import LoopCall

_LINEAR = ("Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "View", "Stack", "Squeeze", "Clone")


class Output(NamedTuple):
    """One tensor that a model call returned."""

    call: LoopCall
    position: int
    is_scalar: bool
    is_half: bool
    device: torch.device


class Gradients(NamedTuple):
    """Those at the ends of the user's part of a graph, multiplied by `scale`."""

    scale: float
    outputs: dict[Output, Tensor]
    weights: list[Tensor]


def tagged(call: LoopCall, output: Any, key: str) -> tuple[Any, bool]:
    """Note the call on its outputs' autograd nodes, so that it lives as long as its graph.

    Return the output, and whether it has any such node. Each guard has its own `key`: to one guard,
    another's model is just the user's code.
    """
    tensors = [output] if isinstance(output, Tensor) else list(nested.tensors(output))
    if any(map(_is_a_leaf_loss, tensors)):  # it needs a node to be tagged
        output = nested.map_tensors(lambda t: t.view_as(t) if _is_a_leaf_loss(t) else t, output)
        tensors = list(nested.tensors(output))
    has_graph = False
    for position, tensor in enumerate(tensors):
        node: Any = tensor.grad_fn
        if node is not None and node._sequence_nr() >= call.first_node:
            outputs = node.metadata.setdefault(key, {})
            outputs[tensor.output_nr] = Output(
                call, position, tensor.numel() == 1, tensor.element_size() < 4, tensor.device
            )
            has_graph = True
    return output, has_graph


def _is_a_leaf_loss(tensor: Tensor) -> bool:
    """With gradient caching the loss is a new leaf, whose hook runs the model's real backward."""
    is_new_leaf = tensor.is_leaf and tensor.requires_grad and type(tensor) is Tensor
    return is_new_leaf and tensor.numel() == 1 and bool(tensor._backward_hooks)


class LossGraph:
    """The ends of the user's part of a graph: model outputs, and weights that it uses itself."""

    def __init__(self, loss: Tensor, key: str) -> None:
        self.key = key
        self.outputs: dict[GradientEdge, Output] = {}
        self.weights: list[Tensor] = []
        self.nodes: set[Any] = set()
        """The autograd nodes in between."""
        self.chained = False
        """Whether a call's input needs a gradient too."""
        self._walk_from(loss)
        outputs = self.outputs.values()
        self.calls = sorted({each.call for each in outputs}, key=attrgetter("first_node"))
        self.healed = any(call.healed for call in self.calls)
        is_one_each = 0 < len(outputs) == len(self.calls) and not (self.weights or self.chained)
        self.complete = is_one_each and all(each.is_scalar for each in outputs)
        """Whether each call returned its own loss, so that a replay gives the whole gradient."""

    def _walk_from(self, loss: Tensor) -> None:
        pending: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
        seen = set()
        while pending:
            node, number = edge = pending.pop()
            if node is None or edge in seen:
                continue
            seen.add(edge)
            if (output := node.metadata.get(self.key, {}).get(number)) is not None:
                self.outputs[GradientEdge(node, number)] = output
                inputs = [t for _, t in output.call.inputs.fields if t.requires_grad]
                pending += [get_gradient_edge(tensor)[:2] for tensor in inputs]
                self.chained |= bool(inputs)
            elif hasattr(node, "variable"):
                self.weights.append(node.variable)
            else:
                self.nodes.add(node)
                pending += node.next_functions

    @property
    def is_linear(self) -> bool:
        """Whether the loss is a weighted sum of the outputs, with weights that are constants."""
        return all(map(_is_linear, self.nodes))

    def differentiate(self, loss: Tensor, scale: float) -> Gradients | None:
        """Return the gradients of `loss * scale`, or None if they cannot be had.

        Only torch's own derivatives are evaluated, directly, so no hook fires and nothing is freed.
        A hand-written backward may edit what it saved, and so must never run twice.
        """
        if self.chained or not all(map(runs_only_torchs_code, self.nodes)):
            return None
        flowing = {(loss.grad_fn, loss.output_nr): torch.full_like(loss, scale)}
        for node in sorted(self.nodes, key=lambda node: -node._sequence_nr()):
            given = [
                flowing.pop((node, number), None) for number in range(len(node._input_metadata))
            ]
            with torch.no_grad():
                made = node(*given)
            results = made if isinstance(made, tuple) else (made,)
            for edge, gradient in zip(node.next_functions, results, strict=True):
                if edge[0] is not None and gradient is not None:
                    like = edge[0]._input_metadata[edge[1]]
                    gradient = gradient.sum_to_size(like.shape).to(like.dtype)
                    flowing[edge] = flowing[edge] + gradient if edge in flowing else gradient
        ends = {output: flowing.pop(edge[:2], None) for edge, output in self.outputs.items()}
        outputs = {output: g for output, g in ends.items() if g is not None}
        return Gradients(scale, outputs, list(flowing.values()))

    def release(self) -> None:
        """Let go of the batches, even if the user keeps the loss."""
        for edge in self.outputs:
            edge.node.metadata.pop(self.key, None)  # type: ignore[attr-defined]


def linear_part(loss: Tensor) -> Iterator[Any]:
    """Yield the autograd nodes of which the loss is a weighted sum, the nearest first."""
    pending: deque[Any] = deque([loss.grad_fn])
    seen = set()
    while pending:
        if (node := pending.popleft()) is not None and node not in seen:
            seen.add(node)
            yield node
            if _is_linear(node):
                pending += (parent for parent, _ in node.next_functions)


def _is_linear(node: Any) -> bool:
    op = type(node).__name__.partition("Backward")[0]
    if op not in ("Mul", "Div"):
        return op in _LINEAR
    constants = [parent is None for parent, _ in node.next_functions]
    return len(constants) == 1 or constants[1] or (op == "Mul" and constants[0])
