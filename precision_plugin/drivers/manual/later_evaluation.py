"""A closure that SAM or LBFGS calls again, in the middle of a `ManualStep`'s update."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from precision_plugin.drivers.manual.unwinding import Failed
from precision_plugin.numerics import gradients
from precision_plugin.replay.replaying import replaying
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import chain_undo
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.counters import Counters


def evaluate_again(
    closure: Callable[[], Any],
    weights: list[Tensor],
    state: TrainingState,
    isolation: Isolation,
    counters: Counters,
    log: IncidentLog,
) -> Any:
    """The weights have moved by now, so only the closure can be redone, at lower scales."""
    scale = counters.scale
    if not (lower := scale.lower_values()):
        return closure()
    carried, point = gradients.copy(weights), isolation.capture()
    undo = chain_undo(point.restore, isolation.capture_rng(), state.discard_gradients)
    for value in (scale.value, *lower):
        try:
            with nullcontext() if value == scale.value else replaying():
                result = closure()
            break
        except Failed as failure:
            if not failure.outcome.forward_ok or value == lower[-1]:
                counters.replace_scale(scale)
                raise
        undo()
        gradients.put_back(carried)
        counters.set_scale(counters.scale.lower_values()[0])
    if value != scale.value:
        text = messages.rescaled(scale.value, value, ", and the closure was redone")
        log.record(counters.step, "rescale", text)
    return result
