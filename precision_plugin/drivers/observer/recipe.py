"""What an observed `Guard` trains with: the loop that torch documents, with a real `GradScaler`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from precision_plugin.base import nested
from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.drivers.observer.loop import result_in_stock
from precision_plugin.drivers.user_loop.backwards import Scaled
from precision_plugin.drivers.user_loop.function_call import FunctionCall
from precision_plugin.drivers.user_loop.loop import NothingToStep, UserLoop
from precision_plugin.drivers.user_loop.window import Position
from precision_plugin.numerics import gradients
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.training.step import StepResult


class StockRecipe:
    """As `Guard` promises, gradients are unscaled between a backward and the step."""

    def __init__(self, loop: UserLoop, schedulers: Sequence[Any], max_norm: float | None) -> None:
        self._loop, self._run = loop, loop.run
        self._schedulers, self._max_norm = schedulers, max_norm
        self._scaler = GradScaler("cpu", enabled=False)
        self._loss_function = FunctionCall(loop, nn.ModuleList(loop.run.tree.roots.values()), _call)
        """One for all the loss functions, so that its audits have one schedule."""
        self._as_left: LossScale | None = None
        """The run's copy of the scale. Any other has been loaded, or is for another device."""

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._run.refresh_if_moved()
        if self._run.counters.scale is not self._as_left:
            self._make_scaler()
        self._loop.backward(loss, *args, given=Scaled(self._scaler.scale(loss), 1.0), **kwargs)

    def step_with(
        self, loss_fn: Callable[..., tuple[Tensor, Any]], batches: Sequence[Any]
    ) -> StepResult:
        """`loss_fn` returns the loss, and whatever else is to be handed back."""
        calls, outputs = [{"batch": batch} for batch in batches] or [{}], []
        self._run.state.discard_gradients()

        def compute(*batch: Any) -> Tensor:
            loss, extra = loss_fn(*batch)
            if not is_replaying():
                outputs.append(nested.map_tensors(Tensor.detach, extra))
            return loss / len(calls) if len(calls) > 1 else loss

        try:
            for number, arguments in enumerate(calls, start=1):
                early = number < len(calls)
                with self._run.tree.wrappers.accumulating() if early else NO_CONTEXT:
                    loss = self._loss_function.watched(compute, **arguments)
                self.backward(loss, position=Position.HIDDEN if early else Position.LAST)
        except BaseException:
            self._loop.reset()
            raise
        return replace(self.step(), outputs=outputs)

    def step(self) -> StepResult:
        counters = self._run.counters
        if not self._loop.in_progress:
            raise NothingToStep("There is nothing to step: call backward(loss) first.")
        self._loop.step(self._update)
        if self._scaler.is_enabled():
            counters.see_scale(self._scaler.get_scale())
        self._as_left = counters.scale
        return result_in_stock(self._loop)

    def _make_scaler(self) -> None:
        scale = self._as_left = self._run.counters.scale
        device, interval = self._run.tree.device.type, scale.growth_interval or 1
        self._scaler = GradScaler(
            device, scale.value, growth_interval=interval, enabled=scale.is_dynamic
        )
        self._scaler.load_state_dict(
            self._scaler.state_dict() | {"_growth_tracker": scale.good_steps}
        )

    def _update(self) -> None:
        state, scaler = self._run.state, self._scaler
        gradients.multiply(state.optimized(), self._run.counters.scale.value)
        if self._max_norm is not None:
            for optimizer in state.optimizers:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(state.in_model_order(), self._max_norm)
        for optimizer in state.optimizers:
            scaler.step(optimizer)
        scaler.update()
        for scheduler in self._schedulers:
            scheduler.step()


def _call(function: Callable[..., Tensor], **batch: Any) -> Tensor:
    """The batch comes by keyword so that a message can call it by that name."""
    return function(*batch.values())
