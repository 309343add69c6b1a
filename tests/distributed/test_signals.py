"""A handler that saves, and waits for the other ranks, as Lightning's does under SLURM."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

from precision_plugin import Guard, is_replaying
from tests.helpers.kit import LOUD, batches, build, sgd


def job(when):
    """Rank 0 is signalled in its forward. Rank 1 has by then gone on to wait for it."""
    rank, group, saves = dist.get_rank(), dist.new_group(backend="gloo"), []
    model = build(gain=LOUD if when == "in a replay" else 1)
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)

    def save(*_):
        guard._run.before_save()
        saves.append(guard.state_dict()["regions"])
        dist.barrier(group)

    def signal_soon(seconds):
        if not signalled:
            signalled.append(threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGUSR1)))
            signalled[0].start()

    def loss_fn(batch):
        if is_replaying() if when == "in a replay" else (when, step) == ("in a step", 3):
            is_first = not signalled
            signal_soon(0.3)
            time.sleep(0.6 * (rank == 0 and is_first))
        return model(batch)

    signalled, before = [], signal.signal(signal.SIGUSR1, save)
    try:
        for step, batch in enumerate(batches(6)):
            if (when, step) == ("before a snapshot", 4):  # rank 1 has put off its handlers
                signal_soon(0.3)
                time.sleep(0.6 * (rank == 0))
            guard.step(loss_fn, batch)
        signalled[0].join()
    finally:
        signal.signal(signal.SIGUSR1, before)
    return saves, guard.state_dict()["regions"], [each.action for each in guard.incidents]


@pytest.mark.parametrize("when", ["in a step", "before a snapshot", "in a replay"])
def test_no_rank_hangs_or_saves_a_trial(pair, when):
    for saves, regions, actions in pair(job, when):
        assert saves == [regions]
        assert actions == ["promote"] * len(regions)
        assert bool(regions) == (when == "in a replay")
