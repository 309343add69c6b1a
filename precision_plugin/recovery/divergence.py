"""Tell exploded weights from a precision fault. Both overflow, but promotions cure only one."""

import math
from dataclasses import replace

from precision_plugin.diagnosis.replay import Replay
from precision_plugin.model import ROOT
from precision_plugin.numerics.regions import Regions, Scope
from precision_plugin.recovery.snapshots import Snapshot
from precision_plugin.recovery.state import TrainingState, to_host


def weights_are_damaged(
    replay: Replay, regions: Regions, state: TrainingState, snapshot: Snapshot | None
) -> bool:
    """Whether, in fp32, the snapshot does far better both on this batch and on its own.

    One batch is not enough: on wrong labels an early, unsure model beats a good one.
    """
    if snapshot is None or snapshot.witness is None:
        return False
    batches, loss_then = snapshot.witness
    if not all(batch.inputs.untouched for batch in batches):
        return False
    replays = replace(replay, batches=batches), replay
    with regions.trying({**regions.plan, ROOT: Scope.TREE}):
        first = replays[0].probe(None)
        if first.error is not None or not _far_worse(first.loss, loss_then):
            return False
        now = first.loss, replay.probe(None).loss
        current = to_host(state.trained)
        try:
            state.restore_weights(
                {k: v for k, v in snapshot.state["model"].items() if k in current}
            )
            then = [each.probe(None).loss for each in replays]
        finally:
            state.restore_weights(current)
    return all(map(_far_worse, now, then))


def _far_worse(loss: float, reference: float) -> bool:
    """Losses may be negative or near zero, so this is a difference and not a ratio."""
    if not math.isfinite(reference):
        return False
    return not math.isfinite(loss) or loss - reference > 100 * max(abs(reference), 0.1)
