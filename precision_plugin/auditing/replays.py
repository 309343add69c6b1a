"""Put a micro-batch under a shadow pass, and replay it so that its real run still stands."""

import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.base import error_kinds
from precision_plugin.numerics import gradients
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.replay import MicroBatch, Replay, scaled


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


def may_come_from_watching(
    error: Exception, replay: Replay, dtype: torch.dtype, scale: float | None
) -> bool:
    """Whether a pass that raised while it was watched should be run again, unwatched.

    An exception that does not come back under watch was the user's, and is not to be lost.
    """
    if error_kinds.is_out_of_memory(error):
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        return True
    if not replay.ranks.all(all(batch.inputs.can_be_restored for batch in replay.batches)):
        return False
    with (
        keeping_real_run(replay, with_gradients=False),
        closing(ShadowPass(replay.tree, dtype)) as shadow,
    ):
        return replay.ranks.all(type(rerun(replay, shadow, scale)) is type(error))


@contextmanager
def keeping_real_run(replay: Replay, with_gradients: bool) -> Iterator[None]:
    """After the block, the model, the inputs and the gradients are as they were before it."""
    leaves = [t for batch in replay.batches for _, t in batch.inputs.fields if t.is_leaf]
    weights = [each for each in replay.measured() if isinstance(each, Tensor)]
    owners = list(dict.fromkeys([*replay.tree.parameters.values(), *weights, *leaves]))
    first_run = FirstRun.of(replay)
    try:
        with gradients.on_host(owners if with_gradients else ()):
            yield
    finally:
        first_run.restore()
