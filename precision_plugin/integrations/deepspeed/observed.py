"""With `observe=True`, an engine keeps its own backward, scaler and step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from precision_plugin.base.patches import Patches
from precision_plugin.config import KEY
from precision_plugin.drivers.user_loop.backwards import Scaled
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.drivers.user_loop.window import Position
from precision_plugin.integrations.deepspeed.engine_state import EngineState
from precision_plugin.integrations.deepspeed.zero import Layout


class ObservedEngineState(EngineState):
    """DeepSpeed's scalers are kept out of the replays, and of nothing else."""

    @override
    def backpropagator(self, replaying: bool) -> Callable[..., object]:
        return super().backpropagator(True) if replaying else self._run_as_stock

    @override
    def discard_gradients(self) -> None:
        with Patches() as patches:
            self.layout.take_over_scaling(patches)
            super().discard_gradients()

    @override
    def _run(self, is_boundary: bool, replaying: bool, scaled_loss: Tensor, **kwargs: Any) -> None:
        with Patches() as patches:
            self.layout.take_over_scaling(patches)
            super()._run(is_boundary, replaying, scaled_loss, **kwargs)

    def _run_as_stock(self, loss: Tensor, **kwargs: Any) -> None:
        self._reduced, self._bad = False, []
        self._backward(loss, scale_wrt_gas=False, **kwargs)
        self._reduced = self.layout.engine.is_gradient_accumulation_boundary()


class ObservedEngine:
    """Shows the loop the backwards and steps of one engine."""

    def __init__(self, engine: Any, loop: UserLoop, layout: Layout) -> None:
        self._engine, self._loop, self._layout = engine, loop, layout
        run = loop.run
        run.counters.reset_scale(dynamic=run.precision.dtype == torch.float16)
        run.patches.wrap(engine, "backward", self._backward)
        run.patches.wrap(engine, "_take_model_step", self._step)
        run.patches.wrap(engine, "load_checkpoint", self._load)

    def _backward(
        self, _: Any, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        engine, counters = self._engine, self._loop.run.counters
        loss = loss / engine.gradient_accumulation_steps() if scale_wrt_gas else loss
        position = Position.LAST if engine.is_gradient_accumulation_boundary() else Position.EARLY
        counters.see_scale(self._layout.stock_scale())
        given = Scaled(loss, counters.scale.value)
        self._loop.backward(loss, position=position, given=given, retain_graph=retain_graph)
        return loss

    def _step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._loop.step(partial(original, *args, **kwargs))
        self._loop.run.counters.see_scale(self._layout.stock_scale())

    def _load(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        path, client_state = original(*args, **kwargs)
        if path is not None:
            client_state.pop(KEY, None)
            self._loop.run.after_load(self._engine.global_steps)
        return path, client_state
