"""Hand the calls, backwards and steps of an unchanged loop to a `UserLoop`.

The calls come through `model_calls.py`, and the rest through `steps.py`.

`optimizer.step` runs eagerly, even when a compiled function calls it. A loop with no scaler gets
none, unless its weights were fp16, which stock cannot train.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from typing_extensions import override

from precision_plugin import config
from precision_plugin.base.model import Models
from precision_plugin.drivers.observer.loop import loop_for
from precision_plugin.drivers.user_loop.loss_graph import LossGraph
from precision_plugin.errors import PrecisionError
from precision_plugin.guard import Guard, guard_for, listed_optimizers
from precision_plugin.integrations import entry
from precision_plugin.integrations.torch_loop.model_calls import ModelCalls
from precision_plugin.integrations.torch_loop.steps import LoopSteps
from precision_plugin.numerics import masters
from precision_plugin.policy import validation
from precision_plugin.reporting import idle_messages
from precision_plugin.training.run import Run


def attach_loop(models: Models, optimizers: Any, keywords: Mapping[str, Any]) -> "TorchLoop":
    settings = replace(config.resolve(keywords), preferred=torch.float32, follows_autocast=True)
    listed = listed_optimizers(optimizers)
    for each in listed:
        validation.check_optimizer(each)
    loop = TorchLoop(Run(models, settings))
    try:
        loop.attach(list(dict.fromkeys(listed)))
    except BaseException:
        loop.close()
        raise
    return loop


class LoopGuard(Guard):
    """The handle of a loop that makes its own backwards and steps."""

    def step(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PrecisionError(idle_messages.NOT_FOR_THE_GUARD.format("optimizer.step()"))

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PrecisionError(idle_messages.NOT_FOR_THE_GUARD.format("loss.backward()"))


class TorchLoop(LoopSteps):
    """One call of `protect(model, optimizer)`."""

    def __init__(self, run: Run) -> None:
        super().__init__(loop_for(run, idle_messages.TORCH_LOOP), run.patches)
        self.guard = guard_for(self._loop, LoopGuard)
        self._newcomers: list[weakref.ref[Optimizer]] = []

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        run = self._run
        run.set_optimizers(optimizers)
        self._calls = ModelCalls(self._loop)
        run.updater.clears_weight_cache = self._calls.has_masters
        # Stock has no way to train fp16 weights, and so no scale of its own for them.
        is_ours = self._calls.has_masters and run.precision.dtype == torch.float16
        run.counters.reset_scale(dynamic=is_ours)
        for model in filter(masters.has_masters, run.tree.tops.values()):
            entry.attach(run.patches, entry.entrance_of(model), self._loop, widen=False)
        self._calls.start()
        self.take(*optimizers)
        run.precision.step_aside = self.close

    def offer(self, optimizer: Optimizer) -> None:
        """Take a newer optimizer for these models at the next backward, once it is fully built."""
        self._newcomers.append(weakref.ref(optimizer))

    @override
    def _before_backward(self, graph: LossGraph | None) -> None:
        if graph is not None and self._newcomers:
            self._take_newcomers()
        self._calls.note_backward(has_calls=graph is None or bool(graph.calls))
        if graph is not None:
            self._warn_if_all_fp32()

    def _take_newcomers(self) -> None:
        """Each replaces any optimizer that has the same weights."""
        run, links, self._newcomers = self._run, self._newcomers, []
        new = those_that_step([each for link in links if (each := link())])
        weights = set(map(id, masters.weights_of(new)))
        kept = [
            each
            for each in run.state.optimizers
            if weights.isdisjoint(map(id, masters.weights_of([each])))
        ]
        run.set_optimizers([*kept, *new])
        self._owners = {each: owner for each, owner in self._owners.items() if owner in kept}
        self.take(*new)

    def _warn_if_all_fp32(self) -> None:
        run = self._run
        is_meant = run.precision.dtype != torch.float32 or run.settings.dtype == torch.float32
        if not is_meant and self._loop.idleness.has_seen_enough:
            self._loop.idleness.say(idle_messages.no_half(run.tree.device.type))


def those_that_step(optimizers: list[Optimizer]) -> list[Optimizer]:
    """Leave out any that is inside another, and so is stepped by that."""
    inner = {id(value) for each in optimizers for value in vars(each).values()}
    return [each for each in optimizers if id(each) not in inner]
