"""Give the optimizers their gradients, unscaled and clipped, and have them step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.base.torch_internals import has_step_pre_hooks
from precision_plugin.numerics import gradients, norms
from precision_plugin.policy.master_weights import Compensation
from precision_plugin.policy.recasts import Recasts
from precision_plugin.reporting import messages
from precision_plugin.rollback.backoff import backed_off
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.counters import Counters

T = TypeVar("T")


class Clipping(NamedTuple):
    """The call of `clip_grad_norm_` whose bits an update is to have."""

    max_norm: float
    weights: Callable[[], list[Tensor]]
    """Returns them in that call's order, on which the last bits of a norm depend."""


class Updater:
    """Every update of the weights goes through this."""

    def __init__(
        self,
        state: TrainingState,
        counters: Counters,
        rollback: RollbackManager,
        compensation: Compensation,
        recasts: Recasts,
    ) -> None:
        self._state, self._counters = state, counters
        self._rollback, self._compensation, self._recasts = rollback, compensation, recasts
        self.clears_weight_cache = True
        """An autocast may be open around an update. The user's own keeps its cache, as in stock."""
        self.was_clipped = False
        """Whether the latest norm was near its limit, so that the next is likely to be."""

    def unscaled_weights(self) -> list[Tensor]:
        """Return the weights whose gradients the user can see, and so must find unscaled."""
        visible = self._state.visible()
        outside = self.outside_optimizers() if visible else ()
        return [*visible, *outside] if outside else visible

    def outside_optimizers(self) -> list[Tensor]:
        """Return the trainable weights that no optimizer holds, if their gradients get scaled."""
        return [] if self._counters.scale.growth_interval is None else self._state.outsiders

    def clip_factor(
        self, clipping: Clipping, norm: float, torchs_norm: Tensor | None
    ) -> float | Tensor:
        """Return the one number that both unscales and clips. `norm` is of unscaled gradients."""
        self.was_clipped = not norms.is_safely_below(norm, clipping.max_norm)
        weights, scale = clipping.weights(), self._counters.scale.value
        return norms.unscale_and_clip_factor(
            weights, norm, clipping.max_norm, scale, torchs_norm=torchs_norm
        )

    def update(self, apply: Callable[[], T], factor: float | Tensor = 1.0) -> T:
        """Call `apply`, which steps the optimizers, with the gradients multiplied by `factor`."""
        with self.gradients_multiplied(factor):
            return self.run_optimizers(apply)

    def gradients_multiplied(self, factor: float | Tensor) -> AbstractContextManager[None]:
        """Get ready for an update, which must be made inside the result."""
        state = self._state
        self._rollback.snapshots.wait()
        self._recasts.before_update()
        if not isinstance(factor, Tensor):
            if factor == 1:
                return NO_CONTEXT
            # A fused kernel divides, which for a clipping factor would not give stock's bits.
            is_plain = not state.tree.wrappers.has_dtensors and self._counters.lr_factor == 1
            if (
                state.only_device
                and is_plain
                and gradients.fused_step_can_multiply(state.optimizers, factor)
            ):
                return gradients.multiplied_in_fused_step(
                    state.optimizers[0], factor, state.only_device
                )
        gradients.multiply(state.optimized(), factor)
        return NO_CONTEXT

    def run_optimizers(self, apply: Callable[[], T]) -> T:
        """Call `apply` with the learning rate backed off and, inside that, with compensation."""
        factor, ceilings = self._counters.lr_factor, self._rollback.bursts.ceilings
        is_plain = factor == 1 and ceilings is None
        rates = NO_CONTEXT if is_plain else backed_off(self._state.optimizers, factor, ceilings)
        if (hooks := self._compensation.inside(rates)) is not NO_CONTEXT:
            apply = partial(_call_inside, hooks, apply)
        result = self._rollback.run_update(apply)
        if self.clears_weight_cache:
            torch.clear_autocast_cache()
        return result

    def with_closure(self) -> "ClosureUpdate":
        """Begin an update by an optimizer that calls its closure."""
        optimizers = self._state.optimizers
        # torch's own evaluate the closure before they touch a weight. A hook may not wait.
        evaluates_first = all(
            type(each).__module__.startswith("torch.optim.") and not has_step_pre_hooks(each)
            for each in optimizers
        )
        if not evaluates_first:
            self._rollback.snapshots.wait()
        return ClosureUpdate(self, self._state.optimized(), evaluates_first)


def _call_inside(context: AbstractContextManager[None], function: Callable[[], T]) -> T:
    with context:
        return function()


class _Abandoned(BaseException):
    """Leaves the optimizer's `step`. It is no Exception, so that its handlers let it pass."""


class ClosureUpdate:
    """One `optimizer.step(closure)`, which evaluates once, or as often as SAM and LBFGS do.

    After each evaluation the closure calls `proceed` or `abandon`.
    """

    def __init__(self, updater: Updater, weights: list[Tensor], evaluates_first: bool) -> None:
        self._updater, self._weights = updater, weights
        self.evaluates_first = evaluates_first
        """Whether the weights are known to be untouched at the first evaluation."""
        self._versions = self._present_versions()
        self._multiplied: AbstractContextManager[None] = NO_CONTEXT
        self.drop: DroppedStep | None = None

    def run(self, step: Callable[[], Any]) -> Any:
        """Call `step`, and return its result, or None if it was abandoned."""
        try:
            return self._updater.run_optimizers(step)
        except _Abandoned:
            return None
        finally:
            self._stop_multiplying()

    def proceed(self, factor: float | Tensor = 1.0) -> None:
        """Let the optimizer have the gradients, multiplied by `factor`."""
        if self._updater.clears_weight_cache:  # the weights may move before the next evaluation
            torch.clear_autocast_cache()
        self._stop_multiplying()
        self._multiplied = self._updater.gradients_multiplied(factor)
        self._multiplied.__enter__()

    def abandon(self, drop: DroppedStep) -> NoReturn:
        """Leave the update. If it has moved the weights already, only a rollback undoes that."""
        self.drop = drop
        if self.has_begun and drop.action != "rollback":
            self.drop = DroppedStep("rollback", messages.MID_UPDATE.format(drop.cause))
        raise _Abandoned

    @property
    def has_begun(self) -> bool:
        return self._versions != self._present_versions()

    def _present_versions(self) -> list[int]:
        return list(map(attrgetter("_version"), self._weights))

    def _stop_multiplying(self) -> None:
        context, self._multiplied = self._multiplied, NO_CONTEXT
        context.__exit__(None, None, None)
