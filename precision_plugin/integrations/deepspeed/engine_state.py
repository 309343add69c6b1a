"""The training state of an engine: flat weights, fp32 partitions, and gradients out of sight."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precision_plugin.base import nested
from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import Ranks
from precision_plugin.integrations.deepspeed.zero import Layout, as_boundary
from precision_plugin.numerics.finite import is_finite
from precision_plugin.numerics.gradients import GradientShard
from precision_plugin.rollback.copies import HostCopy
from precision_plugin.rollback.training_state import TrainingState

_BAD_GRADIENTS_KEPT = 4


class EngineState(TrainingState):
    """Finds the weights, moments and gradients of an engine through its `Layout`."""

    def __init__(
        self, layout: Layout, backward: Callable[..., Any], tree: ModelTree, ranks: Ranks
    ) -> None:
        super().__init__(tree, ranks)
        self.layout, self._backward = layout, backward
        self.optimizers = [layout.inner]
        self.needs_autocast = layout.engine.torch_autocast_enabled()
        self._reduced = False
        self._bad: list[Tensor] = []

    def rescan(self) -> None:
        layout, names = self.layout, {p: name for name, p in self.tree.parameters.items()}
        kinds = {"weights": layout.working_weights(), "masters": layout.masters()}
        self.trained = {
            names.get(tensor, f"DeepSpeed's {kind}[{index}]"): tensor
            for kind, tensors in kinds.items()
            for index, tensor in enumerate(tensors)
        }

    def has_grown(self) -> bool:
        return False

    def optimized(self) -> list[Tensor]:
        return list(self.trained.values())

    def visible(self) -> list[Tensor]:
        return []

    def measured(self) -> list[GradientShard]:
        """DeepSpeed has the whole gradient only after the last backward of a step."""
        grads = [g for pieces in self.layout.gradients() for g in pieces] if self._reduced else []
        return [self._shard(g) for g in (*self._bad, *grads)]

    def backpropagator(self, replaying: bool) -> Callable[..., object]:
        return partial(self._run, self.layout.engine.is_gradient_accumulation_boundary(), replaying)

    def discard_gradients(self) -> None:
        self._reduced, self._bad = False, []
        self.layout.discard_gradients()

    def named_gradients(self) -> Iterator[tuple[str, GradientShard]]:
        names = {tensor: name for name, tensor in self.trained.items()}
        for master, pieces in zip(self.layout.masters(), self.layout.gradients(), strict=True):
            if pieces:
                flat = torch.cat([piece.flatten() for piece in pieces]).to(master)
                padded = torch.nn.functional.pad(flat, (0, master.numel() - flat.numel()))
                yield names[master], self._shard(padded.view_as(master))

    def live(self) -> dict[str, Any]:
        """Stage 3 takes the masters out of the optimizer between steps, which breaks its own."""
        inner = self.layout.inner
        options = [{k: v for k, v in g.items() if k != "params"} for g in inner.param_groups]
        moments = [inner.state.get(master, {}) for master in self.layout.masters()]
        return {
            "model": self.weights(),
            "optimizers": [{"state": moments, "param_groups": options}],
            "registered": self._registered_states(),
        }

    def moments_to_come(self) -> dict[str, int]:
        waiting = {p for p in self.layout.masters() if not self.layout.inner.state.get(p)}
        return {name: 2 * (tensor in waiting) for name, tensor in self.trained.items()}

    def _restore_optimizers(self, saved: HostCopy, keep: tuple[str, ...]) -> None:
        inner, (live,) = self.layout.inner, self.live()["optimizers"]
        spare = dict(nested.named([{"state": live["state"]}], "optimizers"))
        (stored,) = saved.rebuild("optimizers", spare)
        for master, moments in zip(self.layout.masters(), stored["state"], strict=True):
            inner.state.pop(master, None)
            inner.state.update({master: moments} if moments else {})
        for group, options in zip(inner.param_groups, stored["param_groups"], strict=True):
            group.update({key: value for key, value in options.items() if key not in keep})

    def _shard(self, grad: Tensor) -> GradientShard:
        return GradientShard(grad.detach(), self.ranks.size if self.layout.partitioned else 1)

    def _run(self, is_boundary: bool, replaying: bool, scaled_loss: Tensor, **kwargs: Any) -> None:
        """The loss is already scaled. Some versions would not scale it, and yet would unscale."""
        engine, scale = self.layout.engine, self.layout.get_scale()
        with ExitStack() as stack:
            stack.enter_context(as_boundary(engine, is_boundary))
            stack.callback(self.layout.set_scale, scale)
            self.layout.set_scale(1.0)
            for weight in self.tree.parameters.values() if replaying else ():
                if weight.requires_grad:
                    stack.enter_context(weight.register_hook(self._keep_if_bad))
            try:
                self._backward(scaled_loss, scale_wrt_gas=False, **kwargs)
            except Exception:
                self.layout.abandon_backward()
                raise
        self._reduced = is_boundary

    def _keep_if_bad(self, grad: Tensor) -> None:
        """A trace knows where this came from, and ZeRO is about to send it to another rank."""
        if len(self._bad) < _BAD_GRADIENTS_KEPT and not is_finite(grad):
            self._bad.append(grad)
