"""A closure that SAM or LBFGS calls again, in the middle of a `ManualStep`'s update."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from precision_plugin.drivers.unwinding import Failed
from precision_plugin.numerics import gradients
from precision_plugin.replay.replaying import replaying
from precision_plugin.replay.undo import chain_undo
from precision_plugin.reporting import messages
from precision_plugin.training.run import Runtime


def evaluate_again(runtime: Runtime, closure: Callable[[], Any]) -> Any:
    """The weights have moved by now, so only the closure can be redone, at lower scales."""
    scale = runtime.run.scale
    if not (lower := scale.lower_values()):
        return closure()
    carried, point = gradients.copy(runtime.unscaled_weights()), runtime.isolation.capture()
    undo = chain_undo(point.restore, runtime.capture_rng(), runtime.state.discard_gradients)
    for value in (scale.value, *lower):
        try:
            with nullcontext() if value == scale.value else replaying():
                result = closure()
            break
        except Failed as failure:
            if not failure.outcome.forward_ok or value == lower[-1]:
                runtime.run.replace_scale(scale)
                raise
        undo()
        gradients.put_back(carried)
        runtime.run.set_scale(runtime.run.scale.lower_values()[0])
    if value != scale.value:
        text = messages.rescaled(scale.value, value, ", and the closure was redone")
        runtime.log.record(runtime.run.step, "rescale", text)
    return result
