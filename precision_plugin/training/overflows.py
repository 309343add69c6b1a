"""Gradients that overflow the loss scale. Their step is dropped just as stock drops it.

Nothing is run again and nothing is undone: schedulers, metrics and running statistics move, and
`grad` holds what the backward left. Only an optimizer whose gradients overflowed stands still.
"""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics import gradients
from precision_plugin.policy import validation
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.run_state import RunState

OVERFLOW = DroppedStep("rescale", "the gradients overflowed the loss scale.")


class Overflows:
    """Knows which optimizers must not step, from an overflow until their steps are dropped."""

    def __init__(self, run: RunState, state: TrainingState, ranks: Ranks, log: IncidentLog) -> None:
        self._run, self._state, self._ranks, self._log = run, state, ranks, log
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
        return not (self._run.scale.is_suspect or self.are_redone)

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
        return gradients.read(self._ranks, (), weights)[1]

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
        weights, self._leftovers = self._leftovers, []
        if weights and not math.isfinite(gradients.read(self._ranks, (), weights)[1]):
            gradients.discard(weights)

    def _stop_bare_step(self, optimizer: Optimizer, *_: Any) -> None:
        """The user has gone past the framework to the optimizer. With no gradients it stays put."""
        gradients.discard(_weights_of(optimizer))
        self._lower_scale()
        self._was_bypassed = True

    def _lower_scale(self) -> None:
        before = self._run.scale.value
        self._run.update_scale(overflowed=True)
        text = messages.rescaled(before, self._run.scale.value, ", and the step was dropped")
        self._log.record(self._run.step, "rescale", text)


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
