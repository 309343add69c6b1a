"""Hand the calls, backwards and steps of an unchanged loop to a `UserLoop`.

    model(...)                    `model_calls.py`
    backward(), and the scaler    `interception.py`, and [Note: the user's scaler]
    optimizer.step()              a stand-in on that optimizer

Each of these runs the user's own call, once, so a healthy step is stock's.

`optimizer.step` runs eagerly, even when a compiled function calls it. A loop with no scaler gets
none, unless its weights were fp16, which stock cannot train.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from precision_plugin import config
from precision_plugin.base.model import Models
from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.base.torch_internals import in_backward
from precision_plugin.drivers.user_loop.backwards import Scaled
from precision_plugin.drivers.user_loop.loop import NothingToStep, UserLoop
from precision_plugin.errors import PrecisionError
from precision_plugin.guard import Guard, guard_for, listed_optimizers
from precision_plugin.integrations import entry
from precision_plugin.integrations.torch_loop import interception
from precision_plugin.integrations.torch_loop.model_calls import ModelCalls
from precision_plugin.integrations.torch_loop.scalers import Scalers, complex_as_real, scaler_of
from precision_plugin.numerics import gradients, masters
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


class TorchLoop:
    """One call of `protect(model, optimizer)`."""

    def __init__(self, run: Run) -> None:
        self._run, self._loop = run, UserLoop(run, idle_messages.TORCH_LOOP)
        self.guard = guard_for(self._loop, LoopGuard)
        self._scalers = Scalers(run.counters)
        self._owners: dict[Optimizer, Optimizer] = {}
        """The user's optimizers, and those inside them, each with the one that they gave us."""
        self._stepped: set[Optimizer] = set()
        """Those that have had the gradients of the latest backward."""
        self._newcomers: list[weakref.ref[Optimizer]] = []
        self._is_stepping = self._has_complex_weights = False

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
        for optimizer in optimizers:
            self._take(optimizer)
        interception.join(self, run.patches)
        run.precision.step_aside = self.close

    def close(self) -> None:
        self._run.close()

    def trains_any_of(self, weights: Sequence[Tensor]) -> bool:
        own = self._run.state.trained.values() if not self._run.precision.closed else ()
        return not set(map(id, own)).isdisjoint(map(id, weights))

    def offer(self, optimizer: Optimizer) -> None:
        """Take a newer optimizer for these models at the next backward, once it is fully built."""
        self._newcomers.append(weakref.ref(optimizer))

    # What `interception.py` calls.

    @property
    def is_busy(self) -> bool:
        return self._is_stepping or self._loop.watcher.is_paused

    def has(self, optimizer: Optimizer) -> bool:
        return optimizer in self._owners

    def backward(self, root: Tensor, options: dict[str, Any]) -> bool:
        loop, scaler = self._loop, scaler_of(root)
        if scaler is None and self._scalers.exist:
            return False  # it is no part of a step: an attack on the input, say
        loss, scale = root, 1.0
        if scaler is not None:
            scale = self._value_of(scaler)
            with torch.enable_grad():
                loss = root / scale
        graph = loop.forwards.graph_of(loss)
        if not (graph.calls or self.trains_any_of(graph.weights)):
            return False
        if self._newcomers:
            self._take_newcomers()
        if scaler is not None:
            loop.before_scale_changes(scale)
            self._scalers.follow(scaler, scale)
        self._stepped.clear()
        self._calls.note_backward(has_calls=bool(graph.calls))
        self._warn_if_all_fp32()
        is_as_given = scaler is not None or not self._run.counters.scale.is_dynamic
        loop.backward(
            loss, graph=graph, given=Scaled(root, scale) if is_as_given else None, **options
        )
        return True

    def unscale_by(self, optimizer: Optimizer, unscale: Callable[[], None]) -> None:
        if not self.is_busy:
            self._loop.check()
        with complex_as_real(optimizer) if self._has_complex_weights else NO_CONTEXT:
            unscale()

    def step_by(self, scaler: GradScaler, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        self._loop.check()
        if self._scalers.last_read(scaler) is None or not self._has_backward_for(optimizer):
            self._scalers.follow(scaler, scaler.get_scale())
        was_applied, result = self._step(optimizer, step, self._scalers.last_read(scaler) or 1.0)
        if was_applied:
            return result
        # A step that was lost for another cause must not lower the scale.
        if self._run.counters.last_was_undone or not _has_gradients(optimizer):
            return self._scalers.overrule()
        with self._stepping():  # the scaler must find the overflow too
            return self._run.updater.update(step)

    def scale_to_set(self, scaler: GradScaler) -> float | None:
        if self._loop.is_dropping and self._scalers.is_in_use(scaler):
            # A wrapper's step, or the user, has passed it over.
            self._loop.forwards.end_dropped_step()
            if self._run.counters.last_was_undone:
                self._scalers.overrule()
        return self._scalers.take_value_to_set(scaler)

    # The optimizers.

    def _take(self, optimizer: Optimizer) -> None:
        """SAM's `second_step` goes straight to the optimizer that it holds."""
        inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
        for each in [optimizer, *inner] if validation.evaluates_again(optimizer) else [optimizer]:
            self._owners[each] = optimizer
            self._run.patches.wrap(each, "step", partial(self._on_step, each), _as_method)
        self._has_complex_weights |= any(map(Tensor.is_complex, masters.weights_of([optimizer])))

    @torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
    def _on_step(self, optimizer: Optimizer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_busy or in_backward() or optimizer not in self._owners:
            return original(*args, **kwargs)
        if callable(closure := kwargs.pop("closure", None)):
            return self._step_with(
                optimizer, closure, lambda f: original(*args, closure=f, **kwargs)
            )
        if args and callable(args[0]):
            return self._step_with(optimizer, args[0], lambda f: original(f, *args[1:], **kwargs))
        return self._step(optimizer, partial(original, *args, **kwargs))[1]

    def _step(
        self, optimizer: Optimizer, step: Callable[[], Any], scale: float = 1.0
    ) -> tuple[bool, Any]:
        """Return whether `step` was called, and its result."""
        loop, results = self._loop, [None]
        with self._stepping():
            if not self._has_backward_for(optimizer):
                if not _has_gradients(optimizer):
                    return True, step()
                self._stepped.clear()
                self._calls.note_backward(has_calls=True)
                loop.adopt_gradients(scale)
            self._stepped.add(optimizer)
            outcome = loop.step(lambda: results.append(step()), optimizer=self._owners[optimizer])
        return outcome.applied, results[-1]

    def _step_with(
        self, optimizer: Optimizer, closure: Callable[[], Any], step: Callable[[Any], Any]
    ) -> Any:
        """A step that is dropped returns its first loss, as one that is applied does."""
        losses, results = [], []

        def evaluate() -> Any:
            with self._stepping(False):
                losses.append(closure())
            return losses[-1]

        try:
            with self._stepping():
                self._loop.step_with_closure(
                    lambda checked: results.append(step(checked)), evaluate, self._owners[optimizer]
                )
        except NothingToStep:
            self._loop.idleness.say(idle_messages.NO_BACKWARD_IN_CLOSURE)
        self._stepped.add(optimizer)
        return next(iter(results or losses), None)

    def _has_backward_for(self, optimizer: Optimizer) -> bool:
        """It has not, if the gradients were set by hand, as from `autograd.grad`."""
        loop = self._loop
        return loop.in_progress or not (loop.last_result is None or optimizer in self._stepped)

    @contextmanager
    def _stepping(self, is_stepping: bool = True) -> Iterator[None]:
        before, self._is_stepping = self._is_stepping, is_stepping
        try:
            yield
        finally:
            self._is_stepping = before

    def _value_of(self, scaler: GradScaler) -> float:
        """Reading it waits for the device, and it stays the same within a step."""
        known = self._scalers.last_read(scaler) if self._loop.in_progress else None
        return known or scaler.get_scale()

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
        for optimizer in new:
            self._take(optimizer)

    def _warn_if_all_fp32(self) -> None:
        run = self._run
        is_meant = run.precision.dtype != torch.float32 or run.settings.dtype == torch.float32
        if not is_meant and self._loop.idleness.has_seen_enough:
            self._loop.idleness.say(idle_messages.no_half(run.tree.device.type))


def those_that_step(optimizers: list[Optimizer]) -> list[Optimizer]:
    """Leave out any that is inside another, and so is stepped by that."""
    inner = {id(value) for each in optimizers for value in vars(each).values()}
    return [each for each in optimizers if id(each) not in inner]


def _has_gradients(optimizer: Optimizer) -> bool:
    return bool(gradients.gradients_of(masters.weights_of([optimizer])))


def _as_method(optimizer: Optimizer, function: Callable[..., Any]) -> MethodType:
    """A scheduler wraps `step` in turn, and needs a method with the marks of any before it."""

    @functools.wraps(getattr(original := optimizer.step, "__func__", original))
    def step(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return MethodType(step, optimizer)
