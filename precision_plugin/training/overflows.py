"""What is not finite in a run that stock trains well, and so is treated as stock treats it.

Gradients that overflow the loss scale cost their step. Nothing is run again and nothing is undone:
schedulers, metrics and running statistics move, and `grad` holds what the backward left. Only an
optimizer whose gradients overflowed stands still.

A loss that is not finite costs nothing, if its gradients are sound.
"""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics import gradients, norms
from precision_plugin.policy import validation
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.counters import Counters

OVERFLOW = DroppedStep("rescale", "the gradients overflowed the loss scale.")


class Overflows:
    """Knows which optimizers must not step, from an overflow until their steps are dropped."""

    def __init__(
        self, counters: Counters, state: TrainingState, ranks: Ranks, log: IncidentLog
    ) -> None:
        self._counters, self._state, self._ranks, self._log = counters, state, ranks, log
        self._spoilt: dict[Optimizer, RemovableHandle] = {}
        self._leftovers: list[Tensor] = []
        """The weights whose gradients a dropped step has left as they were."""
        self._was_bypassed = False
        self.steps_take_closures = False

    @property
    def are_redone(self) -> bool:
        """Whether the batch is run again at a lower scale instead.

        SAM and LBFGS move the weights between two backwards, so their step cannot be dropped.
        GradScaler cannot drive them either, so there is no stock to follow.
        """
        optimizers = self._state.optimizers
        return self.steps_take_closures or any(map(validation.evaluates_again, optimizers))

    @property
    def are_routine(self) -> bool:
        """Whether one that came now would be taken at its word, with no replay."""
        return not (self._counters.scale.is_suspect or self.are_redone)

    def note(self) -> None:
        """A backward has overflowed. This looks now, since clipping by value would hide it."""
        self.forget()
        state = self._state
        has_several = len(state.optimizers) > 1 or len(state.trained) > len(state.optimized())
        for optimizer in state.optimizers:
            if not (has_several and state.visible() and math.isfinite(self.norm_of(optimizer))):
                self._spoilt[optimizer] = optimizer.register_step_pre_hook(self._stop_bare_step)
        optimized = set(state.optimized())
        self._leftovers += [weight for weight in state.trained.values() if weight not in optimized]
        self._was_bypassed = False

    def forget(self) -> None:
        """The latest backward left every gradient finite, or they have all been discarded."""
        while self._spoilt:
            self._spoilt.popitem()[1].remove()

    def spoils(self, optimizer: Any = None) -> bool:
        """Whether this optimizer must not step. None stands for all of them together."""
        return bool(self._spoilt) if optimizer is None else optimizer in self._spoilt

    def norm_of(self, optimizer: Any = None) -> float:
        weights = self._state.optimized() if optimizer is None else _weights_of(optimizer)
        return norms.read(self._ranks, (), weights)[1]

    def drop_step(self, optimizer: Any = None) -> None:
        """Lower the scale in place of this optimizer's step."""
        if optimizer is None:
            self.forget()
        elif optimizer in self._spoilt:
            self._spoilt.pop(optimizer).remove()
        if not self._was_bypassed:
            self._lower_scale()
        self._leftovers += _weights_of(optimizer) if optimizer else self._state.visible()
        self._was_bypassed = False

    def discard_leftovers(self) -> None:
        """Call before a backward. A loop that never zeroes a gradient must not keep a NaN in it."""
        if not self._leftovers:
            return
        weights, self._leftovers = self._leftovers, []
        if not math.isfinite(norms.read(self._ranks, (), weights)[1]):
            gradients.discard(weights)

    def _stop_bare_step(self, optimizer: Optimizer, *_: Any) -> None:
        """The user has gone past the framework to the optimizer. With no gradients it stays put."""
        gradients.discard(_weights_of(optimizer))
        self._lower_scale()
        self._was_bypassed = True

    def _lower_scale(self) -> None:
        before = self._counters.scale.value
        self._counters.update_scale(overflowed=True)
        text = messages.rescaled(before, self._counters.scale.value, ", and the step was dropped")
        self._log.record(self._counters.step, "rescale", text)


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class HarmlessLosses:
    """Remembers which of NaN, inf and -inf the run has had, so that each is looked into once."""

    def __init__(self, log: IncidentLog) -> None:
        self._log = log
        self._kinds: set[str] = set()

    def includes(self, loss: float) -> bool:
        return str(loss) in self._kinds

    def add(self, step: int, loss: float, fault: DroppedStep | None = None) -> None:
        """A `fault` of precision that was not healed is an incident. A mean over nothing is not."""
        if self.includes(loss):
            return
        self._kinds.add(str(loss))
        if fault is None or fault.in_fp32_too:
            logger.warning("step %d: %s", step, messages.harmless_loss(loss, None))
        else:
            text = messages.harmless_loss(loss, fault.cause)
            self._log.record(step, "warning", text, fault.origin)
