"""Tell which step a forward belongs to, in a loop that the user owns.

The loop never says that a step begins. A forward with gradients on begins one, unless the present
step has had a backward, has a graph that awaits one, or has called only frozen parts so far. Nor
need the loop say that a step ends: it may pass over one that is not finite.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.base.torch_internals import in_backward
from precision_plugin.calls.checker import CallChecker
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaults
from precision_plugin.drivers.user_loop.calls import LoopCall, LoopCalls
from precision_plugin.drivers.user_loop.idleness import Idleness
from precision_plugin.drivers.user_loop.loss_code import LossCode
from precision_plugin.drivers.user_loop.loss_graph import LossGraph, tagged
from precision_plugin.drivers.user_loop.second_passes import SecondPasses
from precision_plugin.drivers.user_loop.watcher import CallWatcher
from precision_plugin.drivers.user_loop.window import Window
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.replay.undo import nothing
from precision_plugin.training.run import Run

_MOST_FAILED_CALLS = 32
"""After this many that ask for a rollback and get no backward, the loop is passing them by."""


MakeWindow = Callable[[LoopCalls, BackwardFaults], Window]


class Forwards:
    """Has the present step's window, and makes the model calls that lead up to its backwards."""

    def __init__(self, run: Run, idleness: Idleness, make_window: MakeWindow) -> None:
        self._run, self._idleness, self._make_window = run, idleness, make_window
        checker = CallChecker(
            run.precision, run.isolation, run.auditor, run.failsafe, run.ranks, trains=True
        )
        self.loss_code = LossCode(run.counters, run.state, run.isolation, run.auditor, run.autocast)
        run.patches.on_close(self.loss_code.end)
        self.second_passes = SecondPasses(run.state)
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
            self.loss_code,
        )
        self._backward_faults = BackwardFaults(run.counters, run.triage)
        self.watcher = CallWatcher(run.tree, run.patches, self._make_call)
        self.key = f"precision_plugin.{id(self)}"
        """Under which the graphs of this run's calls are tagged."""
        self.window: Window | None = None
        self._failed_calls = 0
        self._awaits_first_call = self._begins_with_whole_model = False
        self._pending: weakref.WeakSet[LoopCall] = weakref.WeakSet()
        """Calls whose graph is waiting for a backward."""
        self._graphless: set[nn.Module] | None = None
        """The modules that this forward has called, until one of them returns a graph."""

    @property
    def has_had_backward(self) -> bool:
        return self.window is not None and self.window.backwards > 0

    @property
    def has_begun_step(self) -> bool:
        return self.has_had_backward or bool(self._pending)

    def call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Check one call that has been taken elsewhere. `module` need not be in the tree."""
        if self.watcher.is_paused or in_backward():
            with self._run.autocast():
                return self.watcher.within(module, lambda: module(*args, **kwargs))
        self._run.refresh_if_moved()
        self._open_step(module)
        return self.watcher.within(module, self._make_call, module, args, kwargs)

    def begin_forward(self) -> None:
        """The user's code is about to run under our autocast.

        If its steps begin with a call of the whole model, the statistics that are saved for that
        call serve the step too. Otherwise it may write them with no call, as through `forward()`.
        """
        if (window := self._open_step()) is not None and not self._begins_with_whole_model:
            window.save_statistics()
        # A compiled function that hides the calls would only be compiled again.
        if torch.is_grad_enabled() and self._idleness.has_seen_a_call:
            self.loss_code.begin_if_wanted()

    def end_forward(self) -> None:
        """Our autocast has ended. What follows is loss code only if a call has left a graph."""
        self.watcher.stop()
        if self.loss_code.recording is not None and not self._pending:
            self.loss_code.end()

    def graph_of(self, loss: Tensor) -> LossGraph:
        return LossGraph(loss, self.key)

    def window_for_backward(self) -> Window:
        if self.window is not None and self.window.is_lost:
            self._end_between_forward_and_backward(self.window)
        self._failed_calls = 0
        return self.window or self._new_window()

    def end_dropped_step(self) -> None:
        """Call when the loop shows that a step is over, which it may have passed by."""
        if (window := self.window) is not None and window.backwards and window.drop is not None:
            self.second_passes.before_step(window)
            self._end(window)

    def _open_step(self, module: nn.Module | None = None) -> Window | None:
        """A forward is about to begin. Return its step, if that begins with it."""
        if not torch.is_grad_enabled():
            return None
        if (window := self.window) is not None and (window.backwards or self._failed_calls):
            self._end_if_given_up(window)
        # An earlier window with nothing in it was an evaluation that did not use no_grad.
        is_in_use = self.has_had_backward or self._pending or self.watcher.is_watching
        called = self._graphless
        follows_frozen_parts = called and module is not None and module not in called
        if self.window is not None and (is_in_use or follows_frozen_parts):
            if self._run.settings.observe and not self.has_had_backward:
                self._tell_listeners()  # the loop may be passing every step by
            return None
        self.loss_code.end()
        self._awaits_first_call, self.window = True, None
        if not self._run.precision.depth:  # the loop may have passed the last step by
            self._tell_listeners()
        return self._new_window()

    def _tell_listeners(self) -> None:
        """With several ranks that waits for the end of a step, since they may not be together."""
        listeners = self._run.log.listeners
        if listeners.waiting and self._run.ranks.size == 1 and not is_replaying():
            listeners.tell()

    def _new_window(self) -> Window:
        self.window, self._graphless = self._make_window(self._calls, self._backward_faults), set()
        return self.window

    def _end_if_given_up(self, window: Window) -> None:
        """A loop may pass over a step that is not finite, and so never ask us to end it."""
        run = self._run
        if self._failed_calls >= _MOST_FAILED_CALLS and run.ranks.size == 1:
            self._failed_calls, window.drop = 0, run.drops.find_nonfinite_state(run.ranks)
        elif not (window.is_given_up or self.second_passes.is_given_up(window, run.drops)):
            return
        if window.is_lost:
            self._end(window)

    def _end_between_forward_and_backward(self, window: Window) -> None:
        """The next step's forward has been made, and must keep its graph and its effects."""
        if not self.second_passes.is_given_up(window, self._run.drops):
            return
        if window.drop is not None and window.drop.action == "rollback":
            window.is_given_up = True  # that forward had the same weights, so it is lost too
            return
        window.undo_effects = window.undo_rng = nothing
        self._end(window)

    def _end(self, window: Window) -> None:
        """End a step that has had no update."""
        self.window = None
        self.watcher.unwatched(self._run.ledger.end, window)

    def _make_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        statistics, self._idleness.has_seen_a_call = None, True
        if self.window is not None and self.window.weights_are_spoilt:
            with self._run.autocast():
                return module(*args, **kwargs)
        if self._awaits_first_call and (window := self.window) is not None:
            self._awaits_first_call = False
            self._begins_with_whole_model = self._run.isolation.is_whole_model(module)
            is_current = not window.has_statistics
            saved = window.save_statistics()
            statistics = saved if is_current and self._begins_with_whole_model else None
        try:
            call, output = self._calls.make(module, args, kwargs, statistics)
        except BaseException:
            self.loss_code.end()
            raise
        if not torch.is_grad_enabled():
            if not self._run.is_in_step:
                self._tell_listeners()
        else:
            if call.drop is not None and not self._run.settings.observe:
                self._failed_calls += call.drop.action == "rollback"
            output, is_tagged = tagged(call, output, self.key)
            if is_tagged:
                self._pending.add(call)
                self._graphless = None
                if self.loss_code.recording is not None:
                    weakref.finalize(call, _call_weakly, weakref.WeakMethod(self._note_graph_freed))
            elif self._graphless is not None:
                self._graphless.add(module)
        return output

    def _note_graph_freed(self) -> None:
        """A forward that was recorded may turn out to have no backward, as in an evaluation."""
        is_in_forward = self.watcher.is_watching or self.watcher.is_paused
        if not (is_in_forward or any(self._pending)):
            self.loss_code.end()


def _call_weakly(link: "weakref.WeakMethod[Callable[[], None]]") -> None:
    if (method := link()) is not None:
        method()


class Watching:
    """Our autocast, with the watcher's slots in the modules."""

    __slots__ = ("_autocast", "_forwards", "_is_outermost", "_may_train", "_run")

    def __init__(self, forwards: Forwards, run: Run, may_train: bool) -> None:
        self._forwards, self._run, self._may_train = forwards, run, may_train

    def __enter__(self) -> None:
        watcher, run = self._forwards.watcher, self._run
        if self._may_train and not watcher.is_paused:
            self._forwards.begin_forward()
        self._autocast, self._is_outermost = run.autocast(), not watcher.is_watching
        self._autocast.__enter__()
        if self._is_outermost:
            watcher.start(run.host.roots_are_replayable)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self._is_outermost:
            self._forwards.end_forward()
        self._autocast.__exit__(kind, error, trace)
        if error is not None:
            self._run.ledger.clean_up_after(error)
