"""Hand a `UserLoop` the backwards and steps that are made with torch's own calls.

    backward(), and the scaler    `interception.py`, and [Note: the user's scaler]
    optimizer.step()              a stand-in on that optimizer

Each of these runs the user's own call, once, so a healthy step is stock's. It serves a loop with no
framework, and every framework in a run that is only observed.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from precision_plugin.base.patches import NO_CONTEXT, Patches
from precision_plugin.base.torch_internals import in_backward
from precision_plugin.drivers.user_loop.backwards import Scaled
from precision_plugin.drivers.user_loop.loop import NothingToStep, UserLoop
from precision_plugin.drivers.user_loop.loss_graph import LossGraph
from precision_plugin.integrations.torch_loop import interception
from precision_plugin.integrations.torch_loop.scalers import Scalers, complex_as_real, scaler_of
from precision_plugin.numerics import gradients, masters
from precision_plugin.numerics.loss_scale import SMALLEST
from precision_plugin.policy import validation
from precision_plugin.reporting import idle_messages


class LoopSteps:
    """It is offered each backward in the process, until `patches` closes."""

    def __init__(self, loop: UserLoop, patches: Patches, tells_listeners: bool = True) -> None:
        """A framework may have a better place to tell the listeners than the optimizer's step."""
        self._run, self._loop, self._patches = loop.run, loop, patches
        self._scalers = Scalers(loop.run.counters)
        self._owners: dict[Optimizer, Optimizer] = {}
        """The user's optimizers, and those inside them, each with the one that they gave us."""
        self._stepped: set[Optimizer] = set()
        """Those that have had the gradients of the latest backward."""
        self._is_stepping = self._has_complex_weights = False
        self._is_observing, self._tells_listeners = loop.run.settings.observe, tells_listeners
        interception.join(self, patches)

    def take(self, *optimizers: Optimizer) -> None:
        for optimizer in optimizers:
            if optimizer not in self._owners:
                self._take(optimizer)

    def close(self) -> None:
        self._run.close()

    def trains_any_of(self, weights: Sequence[Tensor]) -> bool:
        own = self._run.state.trained.values() if not self._run.precision.closed else ()
        return not set(map(id, own)).isdisjoint(map(id, weights))

    def _before_backward(self, graph: LossGraph | None) -> None:
        """There is no `graph` if the gradients were set by hand."""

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
        self._before_backward(graph)
        if scaler is not None:
            loop.before_scale_changes(scale)
            self._scalers.follow(scaler, scale)
        self._stepped.clear()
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
            self._scalers.follow(scaler, max(scaler.get_scale(), SMALLEST))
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
        value = self._scalers.take_value_to_set(scaler)
        return None if self._is_observing and not self._run.counters.last_was_undone else value

    def after_step(self) -> None:
        if self._tells_listeners:
            self._run.tell_listeners()

    # The optimizers.

    def _take(self, optimizer: Optimizer) -> None:
        """SAM's `second_step` goes straight to the optimizer that it holds."""
        inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
        for each in [optimizer, *inner] if validation.evaluates_again(optimizer) else [optimizer]:
            self._owners[each] = optimizer
            self._patches.wrap(each, "step", partial(self._on_step, each), _as_method)
        if not self._is_observing:
            self._has_complex_weights |= any(
                map(Tensor.is_complex, masters.weights_of([optimizer]))
            )

    @torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
    def _on_step(self, optimizer: Optimizer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_busy or in_backward() or optimizer not in self._owners:
            return original(*args, **kwargs)
        if callable(closure := kwargs.pop("closure", None)):
            result = self._step_with(
                optimizer, closure, lambda f: original(*args, closure=f, **kwargs)
            )
        elif args and callable(args[0]):
            result = self._step_with(optimizer, args[0], lambda f: original(f, *args[1:], **kwargs))
        else:
            result = self._step(optimizer, partial(original, *args, **kwargs))[1]
        self.after_step()
        return result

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
                self._before_backward(None)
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
        return known or max(scaler.get_scale(), SMALLEST)


def _has_gradients(optimizer: Optimizer) -> bool:
    return bool(gradients.gradients_of(masters.weights_of([optimizer])))


def _as_method(optimizer: Optimizer, function: Callable[..., Any]) -> MethodType:
    """A scheduler wraps `step` in turn, and needs a method with the marks of any before it."""

    @functools.wraps(getattr(original := optimizer.step, "__func__", original))
    def step(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return MethodType(step, optimizer)
