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

from precision_plugin.diagnosis import symptoms
from precision_plugin.diagnosis.replay import MicroBatch, Outcome, in_step, scaled
from precision_plugin.diagnosis.rewind import together
from precision_plugin.errors import PrecisionError
from precision_plugin.numerics import gradients
from precision_plugin.reporting import messages
from precision_plugin.stepping.calls import Call, CallWatcher
from precision_plugin.stepping.inquest import Inquest
from precision_plugin.stepping.links import Links, StandIn, tag
from precision_plugin.stepping.step import StepResult
from precision_plugin.stepping.supervisor import Supervisor
from precision_plugin.stepping.triage import triage
from precision_plugin.stepping.verdict import Drop

T = TypeVar("T")

_LARGEST_NORM = 1e18
"""Past this, the squares in a norm overflow fp32."""


class _Window:
    """The forwards and backwards since the last optimizer step."""

    def __init__(self, run: Supervisor) -> None:
        run.begin_step()
        self.undo_rng = run.capture_rng()
        self.undo_effects = run.capture_effects()
        self.plan = run.regions.plan
        self.losses: list[float] = []
        self.norm = math.nan
        """That of the gradients as the last backward left them, before any clipping."""
        self.drop: Drop | None = None
        self.batches: list[MicroBatch] | None = []
        """What would make the present gradients again, or None if nothing can."""
        self.whole = True
        """Whether `batches` go back to the first backward."""
        self.carried: gradients.Stash = []
        """The gradients that were there before `batches`."""
        self.left: gradients.Fingerprint = []
        """The fingerprint of the gradients as the last backward left them."""
        self.sound = self.left
        """Their fingerprint when they were last known to be finite."""

    def vouches_for(self, weights: Sequence[Tensor]) -> bool:
        return self.norm < _LARGEST_NORM and gradients.fingerprint(weights) == self.sound


class UserLoop:
    def __init__(self, run: Supervisor) -> None:
        self.run = run
        self.watcher = CallWatcher(run, self._note_call)
        self._window: _Window | None = None
        self._pending: weakref.WeakSet[Call] = weakref.WeakSet()
        """Calls whose graph is waiting for a backward."""
        self._ended: StepResult | None = None
        self._inquest = Inquest(run)

    @property
    def in_progress(self) -> bool:
        return self._window is not None and bool(self._window.losses)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        if torch.is_grad_enabled():
            # An earlier window with nothing in it was an evaluation that did not use no_grad.
            idle = not (self.in_progress or self._pending or self.watcher.active)
            if self._window is None or idle:
                self._window = _Window(self.run)
        with self.run.on_error(together()), self.watcher.watching():
            yield

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        window = self._window = self._window or _Window(self.run)
        self._ended = None
        links = Links.of(loss)
        try:
            with (
                self.run.on_error(self._abandon),
                self.watcher.paused(),
                self.run.outside_autocast(),
                # A call is healed eagerly, so a checkpoint must not recompute it compiled.
                torch.compiler.set_stance("force_eager") if links.healed else nullcontext(),
            ):
                if window.drop is None:
                    self._backward(window, loss, links, args, kwargs)
                else:
                    window.losses.append(gradients.read(self.run.ranks, [loss.detach().sum()])[0])
        finally:
            if not kwargs.get("retain_graph"):
                links.release()

    def step(
        self, apply: Callable[[], object], max_norm: float | None = None, optimizer: Hashable = None
    ) -> StepResult:
        """Call `apply` if the gradients are sound. Several optimizers may share one backward."""
        run, window = self.run, self._window
        if window is None or not window.losses:
            if self._ended is None:
                raise PrecisionError("There is nothing to step: call backward(loss) first.")
            if self._ended.applied:
                run.update(apply)
            return self._ended
        self._window = None
        with run.on_error(run.discard_gradients):
            norm, factor = self._measure(window, max_norm)
            if window.drop is None and not math.isfinite(norm):
                window.drop = Drop("skip", messages.EDITED_GRADIENTS)
            loss, whole = sum(window.losses), window.batches if window.whole else None
            if window.drop is None:
                replay = run.replay(whole, together()) if whole else None
                with self.watcher.paused():
                    window.drop = run.recourse.judge(loss, window.norm, replay, optimizer)
            applied = window.drop is None
            self._ended = StepResult(applied, loss, norm if applied else math.nan)
            if window.drop is not None:
                run.end_dropped(window.drop, window.undo_effects, window.undo_rng)
            else:
                run.update(apply, factor)
                run.end_applied(loss, window.norm, whole or ())
                self._inquest.note_applied()
        return self._ended

    def clip(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a framework's own clipping. What was finite before it needs no check after it."""
        window, weights = self._window, self.run.state.visible()
        sound = window is not None and window.vouches_for(weights)
        result = original(*args, **kwargs)
        if window is not None and sound:
            window.sound = gradients.fingerprint(weights)
        return result

    def reset(self) -> None:
        """Forget the last step, and any forward that has had no backward."""
        self._window = self._ended = None

    def _note_call(self, call: Call, output: Any) -> None:
        if tag(call, output):
            self._pending.add(call)

    def _measure(self, window: _Window, max_norm: float | None) -> tuple[float, float | Tensor]:
        """Return the gradients' norm, and the factor that clips them."""
        ranks, weights = self.run.ranks, self.run.state.visible()
        if ranks.all(window.vouches_for(weights)) and (max_norm is None or ranks.size == 1):
            # Not from the norm that we have: an edit through `.data` would have gone unseen.
            return window.norm, gradients.clip_factor_on_device(weights, max_norm)
        _, norm = gradients.read(ranks, (), weights)
        return norm, gradients.clip_factor(norm, max_norm)

    def _abandon(self) -> None:
        self.run.discard_gradients()
        if self._window is not None:
            self._window.undo_effects()
        self._window = None

    def _backward(
        self, window: _Window, loss: Tensor, links: Links, args: Any, kwargs: dict[str, Any]
    ) -> None:
        run, weights = self.run, self.run.state.visible()
        # Gradients that a replay could not make again are kept out of harm's way.
        if not run.ranks.all(gradients.fingerprint(weights) == window.left):
            window.carried, window.batches = gradients.copy(weights), []
            window.whole = not window.losses
        gradients.multiply(weights, run.scale.value)

        plain = not args and kwargs.keys() <= {"retain_graph"} and loss.numel() == 1
        # DDP averages once for each backward, so calls that share one cannot be redone apart.
        complete = links.complete and (run.ranks.size == 1 or len(links.calls) == 1)
        wanted = run.ranks.all(plain and (complete or self._inquest.is_open))
        stand_in = (
            StandIn.build(loss, links, run.autocast, run.state.backpropagator(True))
            if wanted
            else None
        )
        redoable = run.ranks.all(stand_in is not None and complete) if wanted else False
        if stand_in is not None and redoable and window.batches is not None:
            window.batches += [stand_in.micro_batch(call, for_real=True) for call in links.calls]
        else:
            window.batches = None

        try:
            with in_step(run.tree, run.ranks, _may_be_ours):
                run.state.backpropagator(False)(scaled(loss, run.scale.value), *args, **kwargs)
                measured = run.state.measured()
                outcome = Outcome(*gradients.read(run.ranks, [loss.detach().sum()], measured))
        except RuntimeError as error:
            # A checkpoint cannot recompute a forward whose dtypes a later call has changed.
            if _is_stale_checkpoint(error) and not run.ranks.all(run.regions.plan == window.plan):
                window.drop = Drop("skip", messages.PROMOTED_TOO_LATE)
            elif not symptoms.may_be_precision(error):
                raise
            outcome = Outcome(gradients.read(run.ranks, [loss.detach().sum()])[0], error=error)
        window.norm = outcome.norm / run.scale.value
        window.losses.append(outcome.loss)
        if window.drop is None and not outcome.ok:
            window.drop = self._triage(window, links, stand_in, outcome)

        if window.drop is None:
            gradients.multiply(weights, 1 / run.scale.value)
            window.left = window.sound = gradients.fingerprint(weights)
        else:
            run.discard_gradients()

    def _triage(
        self, window: _Window, links: Links, stand_in: StandIn | None, outcome: Outcome
    ) -> Drop | None:
        """Return why the step is lost, or None if a redo has put good gradients in place."""
        run = self.run
        back_to_now = run.capture_all()
        rewind = together(run.discard_gradients, window.undo_effects)
        try:
            rewind()
            unhealed = (call.drop for call in links.calls if call.drop is not None)
            if drop := run.find_poison(run.ranks) or run.ranks.first(next(unhealed, None)):
                return drop
            if not math.isfinite(outcome.loss):
                unseen = run.ranks.all(not links.outputs)
                cause = messages.NO_CALL_SEEN if unseen else messages.IN_USER_CODE.format("loss")
                return Drop("skip", cause)
            if window.batches is None:
                counts = run.ranks.gather(stand_in and len(stand_in.output_grads))
                alike = len(set(counts)) == 1
                return self._inquest.judge(outcome, stand_in if alike else None, rewind)
            replay = replace(run.replay(window.batches, rewind), carried=window.carried)
            verdict = triage(run, replay, outcome, sequel=lambda _: ", and the batch was redone")
            if isinstance(verdict, Drop):
                return verdict
            window.norm = verdict.norm / run.scale.value
            return None
        finally:
            back_to_now()


def _is_stale_checkpoint(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("torch.utils.checkpoint: ")


def _may_be_ours(error: Exception) -> bool:
    return _is_stale_checkpoint(error) or symptoms.may_be_precision(error)
