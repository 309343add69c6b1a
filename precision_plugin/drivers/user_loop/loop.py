"""A loop that the user owns: their forward under our autocast, our backward, our step.

    a model call   is checked, and healed before its output is returned     `calls.py`
    a backward     is checked, and leaves unscaled gradients                `window.py`
    the step       is applied if they were sound

So whatever the user does with the gradients, such as clipping, sees true values. The code between
the calls is theirs, and is never run again. When it must be diagnosed, a tape of it is:
`loss_code.py`.
"""

import math
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.base.torch_internals import in_backward
from precision_plugin.calls.checker import CallChecker
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaults
from precision_plugin.drivers.user_loop.backwards import Options, Scaled
from precision_plugin.drivers.user_loop.calls import LoopCall, LoopCalls
from precision_plugin.drivers.user_loop.idleness import Idleness
from precision_plugin.drivers.user_loop.loss_code import LossCode
from precision_plugin.drivers.user_loop.loss_graph import LossGraph, tagged
from precision_plugin.drivers.user_loop.second_passes import SecondPasses
from precision_plugin.drivers.user_loop.watcher import CallWatcher
from precision_plugin.drivers.user_loop.window import Position, Window
from precision_plugin.errors import PrecisionError
from precision_plugin.replay.undo import nothing
from precision_plugin.reporting import idle_messages
from precision_plugin.training.run import Run
from precision_plugin.training.step import StepResult

T = TypeVar("T")


_MOST_FAILED_CALLS = 32
"""After this many that ask for a rollback and get no backward, the loop is passing them by."""


class NothingToStep(PrecisionError):
    """There has been no backward."""


class UserLoop:
    """Drives steps from the user's own calls of the model, `backward` and `step`."""

    def __init__(self, run: Run, advice: idle_messages.Advice = idle_messages.FRAMEWORK) -> None:
        self.idleness = Idleness(advice)
        self.switch_to(run)

    def switch_to(self, run: Run) -> None:
        """Drive another run from now on. The user's `Guard` holds this loop, and follows."""
        self.run = run
        checker = CallChecker(
            run.precision, run.isolation, run.auditor, run.failsafe, run.ranks, trains=True
        )
        self._loss_code = LossCode(
            run.counters, run.state, run.isolation, run.auditor, run.autocast
        )
        run.patches.on_close(self._loss_code.end)
        run.patches.on_close(self.idleness.stop_watching)
        self._second_passes = SecondPasses(run.state)
        self._calls = LoopCalls(
            checker,
            run.autocast,
            run.precision,
            run.isolation,
            run.counters,
            run.audit_times,
            run.triage,
            run.promotions,
            run.ledger,
            self._loss_code,
        )
        self._backward_faults = BackwardFaults(run.counters, run.triage)
        self.watcher = CallWatcher(run.tree, run.patches, self._make_call)
        self.last_result: StepResult | None = None
        """That of the latest step, until the next backward."""
        self.healed_late = False
        """Whether the losses that the user was given in that step were not the ones trained on."""
        self._key = f"precision_plugin.{id(self)}"
        self._window: Window | None = None
        self._failed_calls = 0
        self._awaits_first_call = self._begins_with_whole_model = False
        self._pending: weakref.WeakSet[LoopCall] = weakref.WeakSet()
        """Calls whose graph is waiting for a backward."""
        self._graphless: set[nn.Module] | None = None
        """The modules that this forward has called, until one of them returns a graph."""

    @property
    def in_progress(self) -> bool:
        return self._window is not None and self._window.backwards > 0

    @property
    def has_begun_step(self) -> bool:
        return self.in_progress or bool(self._pending)

    @property
    def is_dropping(self) -> bool:
        """Whether the checks so far have found that the coming step will not be applied."""
        return self._window is not None and self._window.drop is not None

    def autocast(self, may_train: bool = True) -> AbstractContextManager[None]:
        """Return the context for the user's forward, in which each model call is checked."""
        return _Watching(self, may_train)

    def call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Check one call that has been taken elsewhere. `module` need not be in the tree."""
        if self.watcher.is_paused or in_backward():
            with self.run.autocast():
                return self.watcher.within(module, lambda: module(*args, **kwargs))
        self.run.refresh_if_moved()
        self._open_step(module)
        return self.watcher.within(module, self._make_call, module, args, kwargs)

    def begin_forward(self) -> None:
        """The user's code is about to run under our autocast.

        If its steps begin with a call of the whole model, the statistics that are saved for that
        call serve the step too. Otherwise it may write them with no call, as through `forward()`.
        """
        if (window := self._open_step()) is not None and not self._begins_with_whole_model:
            window.save_statistics()
        if torch.is_grad_enabled():
            self._loss_code.begin_if_wanted()

    def end_forward(self) -> None:
        """Our autocast has ended. What follows is loss code only if a call has left a graph."""
        self.watcher.stop()
        if self._loss_code.recording is not None and not self._pending:
            self._loss_code.end()

    def graph_of(self, loss: Tensor) -> LossGraph:
        return LossGraph(loss, self._key)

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
        recording = self._loss_code.end(loss)
        if self._window is not None and self._window.is_lost:
            self._end_between_forward_and_backward(self._window)
        run, window = self.run, self._window or self._new_window()
        self.last_result, self._failed_calls = None, 0
        graph = graph or LossGraph(loss, self._key)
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
            self._second_passes.after_backward(window)
        except BaseException as error:
            run.ledger.clean_up_after(error, window.forget_backward if given else self._abandon)
            raise
        finally:
            if not kwargs.get("retain_graph"):
                graph.release()

    def before_scale_changes(self, users_scale: float) -> None:
        """One check cannot serve backwards with two scales."""
        if self._window is not None and self._window.gradients.users_scale != users_scale:
            self.check()

    def adopt_gradients(self, users_scale: float) -> None:
        """Call before a `step` whose gradients came from no `backward`."""
        self._loss_code.end()
        window = self._window or self._new_window()
        self.watcher.unwatched(window.adopt_gradients, users_scale)

    def end_dropped_step(self) -> None:
        """Call when the loop shows that a step is over, which it may have passed by."""
        if (window := self._window) is not None and window.backwards and window.drop is not None:
            self._window = None
            self._second_passes.before_step(window)
            self.watcher.unwatched(self.run.ledger.end, window)

    def check(self) -> bool:
        """Make the check that backwards have put off. Returns False if there was none."""
        if self._window is None or not self._window.awaits_check:
            return False
        try:
            with torch.enable_grad():
                self.watcher.unwatched(self._window.check)
        except BaseException as error:
            self.run.ledger.clean_up_after(error, self._abandon)
            raise
        return True

    def step(
        self, apply: Callable[[], object], max_norm: float | None = None, optimizer: Hashable = None
    ) -> StepResult:
        """Call `apply` if the gradients are sound. Several optimizers may share one backward."""
        run, window = self.run, self._window
        if window is None or not window.backwards:
            if self.last_result is None:
                raise NothingToStep("There is nothing to step: call backward(loss) first.")
            return self._step_another(apply, optimizer, self.last_result)
        self._loss_code.end()
        is_fresh, self._window = self.check(), None
        try:
            self._second_passes.before_step(window)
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
            window, self._window = self._window, None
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
        window, weights = self._window, self.run.updater.unscaled_weights()
        was_finite = window is not None and window.known_finite(weights)
        result = original(*args, **kwargs)
        if window is not None and was_finite:
            window.gradients.note_finite(weights)
        return result

    def reset(self) -> None:
        """Forget the last step, and any forward that has had no backward."""
        self._window = self.last_result = None
        self._loss_code.end()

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

    def _open_step(self, module: nn.Module | None = None) -> Window | None:
        """A forward is about to begin. Return its step, if that begins with it."""
        if not torch.is_grad_enabled():
            return None
        if (window := self._window) is not None and (window.backwards or self._failed_calls):
            self._end_if_given_up(window)
        # An earlier window with nothing in it was an evaluation that did not use no_grad.
        is_in_use = self.in_progress or self._pending or self.watcher.is_watching
        called = self._graphless
        follows_frozen_parts = called and module is not None and module not in called
        if self._window is not None and (is_in_use or follows_frozen_parts):
            return None
        self._loss_code.end()
        self._awaits_first_call = True
        return self._new_window()

    def _new_window(self) -> Window:
        self._window, self._graphless = Window(self.run, self._calls, self._backward_faults), set()
        return self._window

    def _end_if_given_up(self, window: Window) -> None:
        """A loop may pass over a step that is not finite, and so never ask us to end it."""
        run = self.run
        if self._failed_calls >= _MOST_FAILED_CALLS and run.ranks.size == 1:
            self._failed_calls, window.drop = 0, run.drops.find_nonfinite_state(run.ranks)
        elif not (window.is_given_up or self._second_passes.is_given_up(window, run.drops)):
            return
        if window.is_lost:
            self._window = None
            self.watcher.unwatched(run.ledger.end, window)

    def _end_between_forward_and_backward(self, window: Window) -> None:
        """The next step's forward has been made, and must keep its graph and its effects."""
        if not self._second_passes.is_given_up(window, self.run.drops):
            return
        if window.drop is not None and window.drop.action == "rollback":
            window.is_given_up = True  # that forward had the same weights, so it is lost too
            return
        window.undo_effects = window.undo_rng = nothing
        self._window = None
        self.watcher.unwatched(self.run.ledger.end, window)

    def _make_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        statistics, self.idleness.has_seen_a_call = None, True
        if self._window is not None and self._window.weights_are_spoilt:
            with self.run.autocast():
                return module(*args, **kwargs)
        if self._awaits_first_call and (window := self._window) is not None:
            self._awaits_first_call = False
            self._begins_with_whole_model = self.run.isolation.is_whole_model(module)
            is_current = not window.has_statistics
            saved = window.save_statistics()
            statistics = saved if is_current and self._begins_with_whole_model else None
        try:
            call, output = self._calls.make(module, args, kwargs, statistics)
        except BaseException:
            self._loss_code.end()
            raise
        if torch.is_grad_enabled():
            self._failed_calls += call.drop is not None and call.drop.action == "rollback"
            output, is_tagged = tagged(call, output, self._key)
            if is_tagged:
                self._pending.add(call)
                self._graphless = None
                if self._loss_code.recording is not None:
                    weakref.finalize(call, _call_weakly, weakref.WeakMethod(self._note_graph_freed))
            elif self._graphless is not None:
                self._graphless.add(module)
        return output

    def _note_graph_freed(self) -> None:
        """A forward that was recorded may turn out to have no backward, as in an evaluation."""
        is_in_forward = self.watcher.is_watching or self.watcher.is_paused
        if not (is_in_forward or any(self._pending)):
            self._loss_code.end()

    def _abandon(self) -> None:
        self.run.state.discard_gradients()
        self.run.overflows.forget()
        if self._window is not None:
            self._window.undo_effects()
        self._window = None


def _call_weakly(link: "weakref.WeakMethod[Callable[[], None]]") -> None:
    if (method := link()) is not None:
        method()


class _Watching:
    """Our autocast, with the watcher's slots in the modules."""

    __slots__ = ("_autocast", "_is_outermost", "_loop", "_may_train")

    def __init__(self, loop: UserLoop, may_train: bool) -> None:
        self._loop, self._may_train = loop, may_train

    def __enter__(self) -> None:
        loop, run = self._loop, self._loop.run
        if self._may_train and not loop.watcher.is_paused:
            loop.begin_forward()
        self._autocast, self._is_outermost = run.autocast(), not loop.watcher.is_watching
        self._autocast.__enter__()
        if self._is_outermost:
            loop.watcher.start(run.host.roots_are_replayable)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self._is_outermost:
            self._loop.end_forward()
        self._autocast.__exit__(kind, error, trace)
        if error is not None:
            self._loop.run.ledger.clean_up_after(error)
