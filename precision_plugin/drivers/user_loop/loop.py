"""A loop that the user owns: their forward under our autocast, our backward, our step.

By default gradients are checked and unscaled inside each `backward`, so whatever the user does with
them afterwards, such as clipping, sees true values.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from precision_plugin.drivers.step_result import StepResult
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaultTracker
from precision_plugin.drivers.user_loop.call import Call
from precision_plugin.drivers.user_loop.calls import CallWatcher
from precision_plugin.drivers.user_loop.loss_graph import LossGraph, tag, with_graph
from precision_plugin.drivers.user_loop.window import Position, Window
from precision_plugin.errors import PrecisionError
from precision_plugin.numerics import gradients
from precision_plugin.training.closure_update import ClosureUpdate
from precision_plugin.training.run import Runtime

T = TypeVar("T")


class UserLoop:
    """Drives steps from the user's own calls of the model, `backward` and `step`."""

    def __init__(self, runtime: Runtime) -> None:
        self.switch_to(runtime)

    def switch_to(self, runtime: Runtime) -> None:
        """Drive another run from now on. The user's `Guard` holds this loop, and follows."""
        self.runtime = runtime
        self.watcher = CallWatcher(runtime, self._note_call)
        self.last_result: StepResult | None = None
        """That of the latest step, until the next backward."""
        self.healed_late = False
        """Whether the losses that the user was given in that step were not the ones trained on."""
        self._key = f"precision_plugin.{id(self)}"
        self._window: Window | None = None
        self._pending: weakref.WeakSet[Call] = weakref.WeakSet()
        """Calls whose graph is waiting for a backward."""
        self._backward_faults = BackwardFaultTracker(runtime)

    @property
    def in_progress(self) -> bool:
        return self._window is not None and self._window.backwards > 0

    @property
    def is_dropping(self) -> bool:
        """Whether the checks so far have found that the coming step will not be applied."""
        return self._window is not None and self._window.drop is not None

    @contextmanager
    def autocast(self) -> Iterator[None]:
        if torch.is_grad_enabled():
            # An earlier window with nothing in it was an evaluation that did not use no_grad.
            idle = not (self.in_progress or self._pending or self.watcher.active)
            if self._window is None or idle:
                self._window = self._new_window()
        with self.runtime.on_error(), self.watcher.watching():
            yield

    def backward(
        self, loss: Tensor, *args: Any, position: Position = Position.UNKNOWN, **kwargs: Any
    ) -> None:
        window = self._window = self._window or self._new_window()
        self.last_result = None
        graph = LossGraph.of(loss, self._key)
        try:
            with (
                self.runtime.on_error(self._abandon),
                self.watcher.paused(),
                self.runtime.precision.outside_autocast(),
                # A call is healed eagerly, so a checkpoint must not recompute it compiled.
                torch.compiler.set_stance("force_eager") if graph.healed else nullcontext(),
            ):
                window.backward(loss, graph, position, args, kwargs)
        finally:
            if not kwargs.get("retain_graph"):
                graph.release()

    def check(self) -> bool:
        """Make the check that backwards have put off. Returns False if there was none."""
        if self._window is None or not self._window.awaits_check:
            return False
        with self.runtime.on_error(self._abandon), self.watcher.paused(), torch.enable_grad():
            self._window.check()
        return True

    def step(
        self, apply: Callable[[], object], max_norm: float | None = None, optimizer: Hashable = None
    ) -> StepResult:
        """Call `apply` if the gradients are sound. Several optimizers may share one backward."""
        runtime, window = self.runtime, self._window
        if window is None or not window.backwards:
            if self.last_result is None:
                raise PrecisionError("There is nothing to step: call backward(loss) first.")
            return self._step_another(apply, optimizer, self.last_result)
        is_fresh, self._window = self.check(), None
        with runtime.on_error(runtime.state.discard_gradients):
            norm, factor = window.measure(max_norm, is_fresh, optimizer)
            with self.watcher.paused():
                window.commit(apply, factor, optimizer)
        return self._conclude(window, norm)

    def step_with_closure(
        self,
        step: Callable[[Callable[[], Any]], object],
        closure: Callable[[], Any],
        optimizer: Hashable = None,
    ) -> StepResult:
        """Call `step` with a `closure` that holds the user's forward and `backward`.

        The first loss, from before the call or from the closure, is the one that counts.
        """
        runtime = self.runtime
        runtime.overflows.steps_take_closures = True
        runtime.begin_step()  # a snapshot or a rollback must not happen inside the update
        update, checked = ClosureUpdate(runtime), []

        def check() -> None:
            is_fresh = self.check()
            window, self._window = self._window, None
            if window is None or not window.backwards:
                return
            checked.append((window, window.measure(None, is_fresh)[0]))
            if len(checked) == 1:
                with self.watcher.paused():
                    window.check_divergence(optimizer)
            if window.drop is not None:
                update.abandon(window.drop)
            update.proceed()

        def begin() -> None:
            check()
            step(evaluate)

        def evaluate() -> Any:
            loss = closure()
            check()
            return loss

        with runtime.on_error(runtime.state.discard_gradients):
            update.run(begin)
        if not checked:
            raise PrecisionError("There is nothing to step: call backward(loss) in the closure.")
        window, norm = checked[0]
        window.drop = update.drop
        window.end(optimizer)
        return self._conclude(window, norm)

    def clip(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a framework's own clipping. What was finite before it needs no check after it."""
        self.check()
        window, weights = self._window, self.runtime.unscaled_weights()
        sound = window is not None and window.known_finite(weights)
        result = original(*args, **kwargs)
        if window is not None and sound:
            window.sound = gradients.fingerprint(weights)
        return result

    def reset(self) -> None:
        """Forget the last step, and any forward that has had no backward."""
        self._window = self.last_result = None

    def _step_another(
        self, apply: Callable[[], object], optimizer: Hashable, first: StepResult
    ) -> StepResult:
        """Step a second optimizer with the gradients of the same backward."""
        runtime, overflows = self.runtime, self.runtime.overflows
        if overflows.spoils(optimizer):
            overflows.drop_step(optimizer)
            return replace(first, applied=False, grad_norm=math.nan)
        if not first.applied:
            if runtime.run.last_was_undone or optimizer is None:
                return first
            if not math.isfinite(norm := overflows.norm_of(optimizer)):
                return first
            first = replace(first, applied=True, grad_norm=norm)
        runtime.update(apply)
        runtime.run.update_scale(overflowed=False)
        return first

    def _new_window(self) -> Window:
        return Window(self.runtime, self.watcher.healer, self._backward_faults)

    def _conclude(self, window: Window, norm: float) -> StepResult:
        applied, self.healed_late = window.drop is None, window.healed_late
        self.last_result = StepResult(applied, window.loss, norm if applied else math.nan)
        return self.last_result

    def _note_call(self, call: Call, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return output
        if tag(call, output := with_graph(output), self._key):
            self._pending.add(call)
        return output

    def _abandon(self) -> None:
        self.runtime.state.discard_gradients()
        self.runtime.overflows.forget()
        if self._window is not None:
            self._window.undo_effects()
        self._window = None
