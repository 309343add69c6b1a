"""A loop that the user owns: their forward under our autocast, our backward, our step.

    a forward      begins a step, or goes on with one                       `forwards.py`
    a model call   is checked, and healed before its output is returned     `calls.py`
    a backward     is checked, and leaves unscaled gradients                `window.py`
    the step       is applied if they were sound

So whatever the user does with the gradients, such as clipping, sees no scale but their own. The
code between the calls is theirs, and is never run again. When it must be diagnosed, a tape of it
is: `loss_code.py`.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.drivers.user_loop.backwards import Options, Scaled
from precision_plugin.drivers.user_loop.forwards import Forwards, MakeWindow, Watching
from precision_plugin.drivers.user_loop.idleness import Idleness
from precision_plugin.drivers.user_loop.loss_graph import LossGraph
from precision_plugin.drivers.user_loop.window import Position, Window
from precision_plugin.errors import PrecisionError
from precision_plugin.reporting import idle_messages
from precision_plugin.training.run import Run
from precision_plugin.training.step import StepResult

T = TypeVar("T")


class NothingToStep(PrecisionError):
    """There has been no backward."""


class UserLoop:
    """Drives steps from the user's own calls of the model, `backward` and `step`."""

    def __init__(self, run: Run, advice: idle_messages.Advice = idle_messages.FRAMEWORK) -> None:
        self.idleness = Idleness(advice)
        self.run = run
        self.switch_to(run)

    def switch_to(self, run: Run) -> None:
        """Drive another run from now on. The user's `Guard` holds this loop, and follows."""
        for function in self.run.log.listeners.functions:
            run.log.listen(function)
        self.run, self.forwards = run, Forwards(run, self.idleness, self._windows_of(run))
        self.watcher = self.forwards.watcher
        run.patches.on_close(self.idleness.stop_watching)
        self.last_result: StepResult | None = None
        """That of the latest step, until the next backward."""
        self.healed_late = False
        """Whether the losses that the user was given in that step were not the ones trained on."""

    @property
    def in_progress(self) -> bool:
        return self.forwards.has_had_backward

    @property
    def is_dropping(self) -> bool:
        """Whether the checks so far have found that the coming step will not be applied."""
        return self.forwards.window is not None and self.forwards.window.drop is not None

    def autocast(self, may_train: bool = True) -> AbstractContextManager[None]:
        """Return the context for the user's forward, in which each model call is checked."""
        return Watching(self.forwards, self.run, may_train)

    def call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Check one call that has been taken elsewhere. `module` need not be in the tree."""
        return self.forwards.call(module, args, kwargs)

    def backward(
        self,
        loss: Tensor,
        *args: Any,
        position: Position = Position.UNKNOWN,
        graph: LossGraph | None = None,
        given: Scaled | None = None,
        **kwargs: Any,
    ) -> None:
        """If the user's own backward is `given`, that is run, and `loss` only stands for it."""
        run, forwards, self.last_result = self.run, self.forwards, None
        recording, window = forwards.loss_code.end(loss), forwards.window_for_backward()
        graph = graph or LossGraph(loss, forwards.key)
        self.idleness.note_backward(
            window.backwards + 1, next(iter(run.state.trained.values()), None)
        )
        # Stock leaves on an autocast that is around its backward.
        as_it_is = given is not None and not run.regions.in_force
        # A call is healed eagerly, so a checkpoint must not recompute it compiled.
        stance = torch.compiler.set_stance("force_eager") if graph.healed else NO_CONTEXT
        try:
            with NO_CONTEXT if as_it_is else run.precision.outside_autocast(), stance:
                self.watcher.unwatched(
                    window.backward, loss, graph, recording, position, given, Options(args, kwargs)
                )
            self.forwards.second_passes.after_backward(window)
        except BaseException as error:
            run.ledger.clean_up_after(error, window.forget_backward if given else self._abandon)
            raise
        finally:
            if not kwargs.get("retain_graph"):
                graph.release()

    def before_scale_changes(self, users_scale: float) -> None:
        """One check cannot serve backwards with two scales."""
        window = self.forwards.window
        if window is not None and window.gradients.users_scale != users_scale:
            self.check()

    def adopt_gradients(self, users_scale: float) -> None:
        """Call before a `step` whose gradients came from no `backward`."""
        self.forwards.loss_code.end()
        window = self.forwards.window_for_backward()
        self.watcher.unwatched(window.adopt_gradients, users_scale)

    def check(self) -> bool:
        """Make the check that backwards have put off. Returns False if there was none."""
        if self.forwards.window is None or not self.forwards.window.awaits_check:
            return False
        try:
            with torch.enable_grad():
                self.watcher.unwatched(self.forwards.window.check)
        except BaseException as error:
            self.run.ledger.clean_up_after(error, self._abandon)
            raise
        return True

    def step(
        self, apply: Callable[[], object], max_norm: float | None = None, optimizer: Hashable = None
    ) -> StepResult:
        """Call `apply` if the gradients are sound. Several optimizers may share one backward."""
        run, window = self.run, self.forwards.window
        if window is None or not window.backwards:
            if self.last_result is None:
                raise NothingToStep("There is nothing to step: call backward(loss) first.")
            return self._step_another(apply, optimizer, self.last_result)
        self.forwards.loss_code.end()
        is_fresh, self.forwards.window = self.check(), None
        try:
            self.forwards.second_passes.before_step(window)
            norm, factor = window.measure(max_norm, is_fresh, optimizer)
            self.watcher.unwatched(run.ledger.commit, window, apply, factor, optimizer)
        except BaseException as error:
            run.ledger.clean_up_after(error, run.state.discard_gradients)
            raise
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
        run = self.run
        run.overflows.steps_take_closures = True
        run.begin_step()  # a snapshot or a rollback must not happen inside the update
        update, checked = run.updater.with_closure(), []

        def check() -> None:
            is_fresh = self.check()
            window, self.forwards.window = self.forwards.window, None
            if window is None or not window.backwards:
                return
            checked.append((window, window.measure(None, is_fresh)[0]))
            if len(checked) == 1:
                self.watcher.unwatched(run.ledger.check_divergence, window, optimizer)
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

        try:
            update.run(begin)
        except BaseException as error:
            run.ledger.clean_up_after(error, run.state.discard_gradients)
            raise
        if not checked:
            raise NothingToStep("There is nothing to step: call backward(loss) in the closure.")
        window, norm = checked[0]
        window.drop = update.drop
        run.ledger.end(window, optimizer)
        return self._conclude(window, norm)

    def clip(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a framework's own clipping. What was finite before it needs no check after it."""
        self.check()
        window, weights = self.forwards.window, self.run.updater.unscaled_weights()
        was_finite = window is not None and window.known_finite(weights)
        result = original(*args, **kwargs)
        if window is not None and was_finite:
            window.gradients.note_finite(weights)
        return result

    def reset(self) -> None:
        """Forget the last step, and any forward that has had no backward."""
        self.forwards.window = self.last_result = None
        self.forwards.loss_code.end()

    def _windows_of(self, run: Run) -> MakeWindow:
        return partial(Window, run)

    def _step_another(
        self, apply: Callable[[], object], optimizer: Hashable, first: StepResult
    ) -> StepResult:
        """Step a second optimizer with the gradients of the same backward."""
        run, overflows = self.run, self.run.overflows
        if overflows.spoils(optimizer):
            overflows.drop_step(optimizer)
            return replace(first, applied=False, grad_norm=math.nan)
        if not first.applied:
            if run.counters.last_was_undone or optimizer is None:
                return first
            if not math.isfinite(norm := overflows.norm_of(optimizer)):
                return first
            first = replace(first, applied=True, grad_norm=norm)
        run.updater.update(apply)
        run.counters.update_scale(overflowed=False)
        return first

    def _conclude(self, window: Window, norm: float) -> StepResult:
        applied, self.healed_late = window.drop is None, window.healed_late
        self.last_result = StepResult(applied, window.loss, norm if applied else math.nan)
        return self.last_result

    def _abandon(self) -> None:
        self.run.state.discard_gradients()
        self.run.overflows.forget()
        if self.forwards.window is not None:
            self.forwards.window.undo_effects()
        self.forwards.window = None
