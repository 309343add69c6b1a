"""Put a micro-batch under a shadow pass, and replay it so that its real run still stands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.diagnosis.replay import MicroBatch, Replay, scaled
from precision_plugin.numerics import gradients


def shadowed(batch: MicroBatch, shadow: ShadowPass, scale: float) -> MicroBatch:
    """Return the same micro-batch, with its forward and backward watched."""

    def backward(loss: Tensor) -> None:
        with shadow.watching(scale):
            batch.backward(loss)

    return replace(batch, forward=lambda: shadow.forward(batch.forward), backward=backward)


def rerun(replay: Replay, shadow: ShadowPass, scale: float | None) -> Exception | None:
    """Make one isolated replay under `shadow`. With no `scale`, its result need not be a loss."""

    def run(batch: MicroBatch) -> None:
        result: Any = shadow.forward(batch.forward)
        replay.ranks.sync()
        if scale is not None and result is not None:
            with shadow.watching(scale):
                batch.bare_backward(scaled(result, scale))

    return replay.experiment(run, backward=scale is not None, same_draws=False).error


@contextmanager
def keeping_real_run(replay: Replay, with_gradients: bool) -> Iterator[None]:
    """After the block, the model, the inputs and the gradients are as they were before it."""
    leaves = [t for batch in replay.batches for _, t in batch.inputs.fields if t.is_leaf]
    weights = [each for each in replay.measured() if isinstance(each, Tensor)]
    owners = list(dict.fromkeys([*replay.tree.parameters.values(), *weights, *leaves]))
    undo_inputs = [batch.inputs.capture_containers() for batch in replay.batches]
    point = replay.isolation.capture_everything()
    try:
        with gradients.on_host(owners if with_gradients else ()):
            yield
    finally:
        for undo in (*undo_inputs, point.restore):
            undo()
