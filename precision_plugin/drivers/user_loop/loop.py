"""A loop that the user owns: their forward under our autocast, our backward, our step.

Gradients are checked and unscaled inside each `backward`, so whatever the user does with them
afterwards, such as clipping, sees true and finite values.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.replay import (
    MicroBatch,
    Outcome,
    run_checked,
    scaled,
)
from precision_plugin.drivers.step_result import StepResult
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaultTracker
from precision_plugin.drivers.user_loop.calls import Call, CallWatcher
from precision_plugin.drivers.user_loop.loss_graph import LossGraph, SurrogateLoss, tag
from precision_plugin.errors import PrecisionError
from precision_plugin.isolation.undo import chain_undo
from precision_plugin.numerics import gradients
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.reporting import messages
from precision_plugin.runtime.attempt import Attempt
from precision_plugin.runtime.runtime import Runtime
from precision_plugin.runtime.triage import check_weights, triage

T = TypeVar("T")

_LARGEST_NORM = 1e18
"""Past this, the squares in a norm overflow fp32."""


class _Window(Attempt):
    """The forwards and backwards since the last optimizer step."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.plan = runtime.regions.plan
        self.losses: list[float] = []
        self.redo: list[MicroBatch] | None = []
        """What would make the present gradients again, or None if nothing can."""
        self.whole = True
        """Whether `redo` goes back to the first backward."""
        self.carried: gradients.Stash = []
        """The gradients that were there before `redo`."""
        self.left: gradients.Fingerprint = []
        """The fingerprint of the gradients as the last backward left them."""
        self.sound = self.left
        """Their fingerprint when they were last known to be finite."""

    def known_finite(self, weights: Sequence[Tensor]) -> bool:
        return self.norm < _LARGEST_NORM and gradients.fingerprint(weights) == self.sound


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
        self._window: _Window | None = None
        self._pending: weakref.WeakSet[Call] = weakref.WeakSet()
        """Calls whose graph is waiting for a backward."""
        self._backward_faults = BackwardFaultTracker(runtime)

    @property
    def in_progress(self) -> bool:
        return self._window is not None and bool(self._window.losses)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        if torch.is_grad_enabled():
            # An earlier window with nothing in it was an evaluation that did not use no_grad.
            idle = not (self.in_progress or self._pending or self.watcher.active)
            if self._window is None or idle:
                self._window = _Window(self.runtime)
        with self.runtime.on_error(), self.watcher.watching():
            yield

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        window = self._window = self._window or _Window(self.runtime)
        self.last_result = None
        graph = LossGraph.of(loss)
        try:
            with (
                self.runtime.on_error(self._abandon),
                self.watcher.paused(),
                self.runtime.precision.outside_autocast(),
                # A call is healed eagerly, so a checkpoint must not recompute it compiled.
                torch.compiler.set_stance("force_eager") if graph.healed else nullcontext(),
            ):
                if window.drop is None:
                    self._backward(window, loss, graph, args, kwargs)
                else:
                    window.losses.append(
                        gradients.read(self.runtime.ranks, [loss.detach().sum()])[0]
                    )
        finally:
            if not kwargs.get("retain_graph"):
                graph.release()

    def step(
        self, apply: Callable[[], object], max_norm: float | None = None, optimizer: Hashable = None
    ) -> StepResult:
        """Call `apply` if the gradients are sound. Several optimizers may share one backward."""
        runtime, window = self.runtime, self._window
        if window is None or not window.losses:
            if self.last_result is None:
                raise PrecisionError("There is nothing to step: call backward(loss) first.")
            if self.last_result.applied:
                runtime.update(apply)
            return self.last_result
        self._window = None
        with runtime.on_error(runtime.state.discard_gradients):
            norm, factor = self._measure(window, max_norm)
            if window.drop is None and not math.isfinite(norm):
                window.drop = DroppedStep("skip", messages.EDITED_GRADIENTS)
            window.loss, window.batches = sum(window.losses), window.redo if window.whole else None
            with self.watcher.paused():
                applied = window.commit(apply, factor, optimizer)
        self.last_result = StepResult(applied, window.loss, norm if applied else math.nan)
        if applied:
            self._backward_faults.note_applied()
        return self.last_result

    def clip(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a framework's own clipping. What was finite before it needs no check after it."""
        window, weights = self._window, self.runtime.state.visible()
        sound = window is not None and window.known_finite(weights)
        result = original(*args, **kwargs)
        if window is not None and sound:
            window.sound = gradients.fingerprint(weights)
        return result

    def reset(self) -> None:
        """Forget the last step, and any forward that has had no backward."""
        self._window = self.last_result = None

    def _note_call(self, call: Call, output: Any) -> None:
        if tag(call, output):
            self._pending.add(call)

    def _measure(self, window: _Window, max_norm: float | None) -> tuple[float, float | Tensor]:
        """Return the gradients' norm, and the factor that clips them."""
        ranks, weights = self.runtime.ranks, self.runtime.state.visible()
        if ranks.all(window.known_finite(weights)) and (max_norm is None or ranks.size == 1):
            # Not from the norm that we have: an edit through `.data` would have gone unseen.
            return window.norm, gradients.clip_factor_on_device(weights, max_norm)
        _, norm = gradients.read(ranks, (), weights)
        return norm, gradients.clip_factor(norm, max_norm)

    def _abandon(self) -> None:
        self.runtime.state.discard_gradients()
        if self._window is not None:
            self._window.undo_effects()
        self._window = None

    def _backward(
        self, window: _Window, loss: Tensor, graph: LossGraph, args: Any, kwargs: dict[str, Any]
    ) -> None:
        runtime, weights = self.runtime, self.runtime.state.visible()
        untouched, no_promotion = runtime.ranks.everywhere(
            [gradients.fingerprint(weights) == window.left, not runtime.promotions.provisional]
        )
        promoted = not no_promotion
        if not untouched:  # a replay could not make these gradients again, so keep a copy
            window.carried, window.redo = gradients.copy(weights), []
            window.whole = not window.losses
        gradients.multiply(weights, runtime.run.scale.value)

        plain = not args and kwargs.keys() <= {"retain_graph"} and loss.numel() == 1
        # DDP averages once for each backward, so calls that share one cannot be redone apart.
        complete = graph.complete and (runtime.ranks.size == 1 or len(graph.calls) == 1)
        wanted = runtime.ranks.all(plain and (complete or self._backward_faults.is_tracking))
        surrogate = (
            SurrogateLoss.build(loss, graph, runtime.autocast, runtime.state.backpropagator(True))
            if wanted
            else None
        )
        redoable = runtime.ranks.all(surrogate is not None and complete) if wanted else False
        if surrogate is not None and redoable and window.redo is not None:
            window.redo += [surrogate.micro_batch(call, for_real=True) for call in graph.calls]
        else:
            window.redo = None

        def backward() -> Outcome:
            scaled_loss = scaled(loss, runtime.run.scale.value)
            runtime.state.backpropagator(False)(scaled_loss, *args, **kwargs)
            measured = runtime.state.measured()
            return Outcome(*gradients.read(runtime.ranks, [loss.detach().sum()], measured))

        outcome = run_checked(runtime.tree, runtime.ranks, backward, _may_be_ours)
        if (error := outcome.error) is not None:
            # A checkpoint cannot recompute a forward whose dtypes a later call has changed.
            same_plan = runtime.ranks.all(runtime.regions.plan == window.plan)
            if _is_stale_checkpoint(error) and not same_plan:
                window.drop = DroppedStep("skip", messages.PROMOTED_TOO_LATE)
            elif not error_kinds.may_be_precision(error):
                raise error
            outcome.loss = gradients.read(runtime.ranks, [loss.detach().sum()])[0]
        window.norm = outcome.norm / runtime.run.scale.value
        window.losses.append(outcome.loss)
        if window.drop is None and promoted:
            window.drop = self._check_weights(window)
        if window.drop is None and not outcome.ok:
            window.drop = self._triage(window, graph, surrogate, outcome)

        if window.drop is None:
            gradients.multiply(weights, 1 / runtime.run.scale.value)
            window.left = window.sound = gradients.fingerprint(weights)
        else:
            runtime.state.discard_gradients()

    def _check_weights(self, window: _Window) -> DroppedStep | None:
        """A call has been healed. Announce that, unless it was the weights that had blown up."""
        runtime = self.runtime
        replay = runtime.replay(window.redo, chain_undo()) if window.redo else None
        if (drop := check_weights(runtime, replay)) is None:
            runtime.promotions.confirm()
        return drop

    def _triage(
        self, window: _Window, graph: LossGraph, surrogate: SurrogateLoss | None, outcome: Outcome
    ) -> DroppedStep | None:
        """Return why the step is lost, or None if a redo has put good gradients in place."""
        runtime = self.runtime
        back_to_now = runtime.capture_all()
        rewind = chain_undo(runtime.state.discard_gradients, window.undo_effects)
        try:
            rewind()
            unhealed = (call.drop for call in graph.calls if call.drop is not None)
            if drop := runtime.drops.find_nonfinite_state(runtime.ranks) or runtime.ranks.first(
                next(unhealed, None)
            ):
                return drop
            if not math.isfinite(outcome.loss):
                unseen = runtime.ranks.all(not graph.outputs)
                cause = messages.NO_CALL_SEEN if unseen else messages.IN_USER_CODE.format("loss")
                return DroppedStep("skip", cause)
            if window.redo is None:
                counts = runtime.ranks.gather(surrogate and len(surrogate.output_grads))
                alike = len(set(counts)) == 1
                return self._backward_faults.diagnose(outcome, surrogate if alike else None, rewind)
            replay = replace(runtime.replay(window.redo, rewind), carried=window.carried)
            verdict = triage(
                runtime, replay, outcome, sequel=lambda _: ", and the batch was redone"
            )
            if isinstance(verdict, DroppedStep):
                return verdict
            window.norm = verdict.norm / runtime.run.scale.value
            return None
        finally:
            back_to_now()


def _is_stale_checkpoint(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("torch.utils.checkpoint: ")


def _may_be_ours(error: Exception) -> bool:
    return _is_stale_checkpoint(error) or error_kinds.may_be_precision(error)
