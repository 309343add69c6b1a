"""Connect a loss that the user computed to the model calls that it came from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from precision_plugin.base import nested
from precision_plugin.drivers.user_loop.call import Call

_LINEAR = ("Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "View", "Stack", "Squeeze", "Clone")


class Output(NamedTuple):
    """One tensor that a model call returned."""

    call: Call
    position: int
    is_scalar: bool
    is_half: bool
    device: torch.device


class Gradients(NamedTuple):
    """Those at the ends of the user's part of a graph, multiplied by `scale`."""

    scale: float
    outputs: dict[Output, Tensor]
    weights: list[Tensor]


def tag(call: Call, output: Any, key: str) -> bool:
    """Note the call on its outputs' autograd nodes, so that it lives as long as its graph.

    Each guard has its own `key`. To one guard, another's model is just the user's code.
    """
    tagged = False
    for position, tensor in enumerate(nested.tensors(output)):
        node: Any = tensor.grad_fn
        if node is not None and node._sequence_nr() >= call.first_node:
            outputs = node.metadata.setdefault(key, {})
            outputs[tensor.output_nr] = Output(
                call, position, tensor.numel() == 1, tensor.element_size() < 4, tensor.device
            )
            tagged = True
    return tagged


@dataclass
class LossGraph:
    """The ends of the user's part of a graph: model outputs, and weights that it uses itself."""

    key: str
    outputs: dict[GradientEdge, Output] = field(default_factory=dict)
    weights: list[Tensor] = field(default_factory=list)
    nodes: set[Any] = field(default_factory=set)
    """The autograd nodes in between."""
    chained: bool = False
    """Whether a call's input needs a gradient too."""

    @classmethod
    def of(cls, loss: Tensor, key: str) -> Self:
        graph, seen = cls(key), set()
        pending: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
        while pending:
            node, number = edge = pending.pop()
            if node is None or edge in seen:
                continue
            seen.add(edge)
            if (output := node.metadata.get(key, {}).get(number)) is not None:
                graph.outputs[GradientEdge(node, number)] = output
                inputs = [t for _, t in output.call.inputs.fields if t.requires_grad]
                pending += [get_gradient_edge(tensor)[:2] for tensor in inputs]
                graph.chained |= bool(inputs)
            elif hasattr(node, "variable"):
                graph.weights.append(node.variable)
            else:
                graph.nodes.add(node)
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

    @property
    def is_linear(self) -> bool:
        """Whether the loss is a weighted sum of the outputs, with weights that are constants."""
        return all(map(_is_linear, self.nodes))

    def differentiate(self, loss: Tensor, scale: float) -> Gradients | None:
        """Return the gradients of `loss * scale`, or None if they cannot be had.

        Only torch's own derivatives are evaluated, directly, so no hook fires and nothing is freed.
        A hand-written backward may edit what it saved, and so must never run twice.
        """
        if self.chained or not all(map(_is_torchs_own, self.nodes)):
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


def _is_linear(node: Any) -> bool:
    op = type(node).__name__.partition("Backward")[0]
    if op not in ("Mul", "Div"):
        return op in _LINEAR
    constants = [parent is None for parent, _ in node.next_functions]
    return len(constants) == 1 or constants[1] or (op == "Mul" and constants[0])


def _is_torchs_own(node: Any) -> bool:
    """A saved tensor with an unpack hook, as under a checkpoint, would run the user's code too."""
    if getattr(torch._C._functions, type(node).__name__, None) is not type(node):
        return False
    saved = (getattr(node, key) for key in dir(node) if key.startswith("_raw_saved_"))
    return type(node).__name__ != "CopySlices" and all(
        getattr(each, "unpack_hook", None) is None for each in saved
    )


def with_graph(output: Any) -> Any:
    """Give an autograd node to a new leaf that a call returns, so that it can be tagged.

    With gradient caching the loss is such a leaf, whose hook runs the model's real backward.
    """

    def linked(tensor: Tensor) -> Tensor:
        is_new_leaf = tensor.requires_grad and tensor.is_leaf and type(tensor) is Tensor
        is_a_loss = is_new_leaf and tensor.numel() == 1 and tensor._backward_hooks
        return tensor.view_as(tensor) if is_a_loss else tensor

    return nested.map_tensors(linked, output)
