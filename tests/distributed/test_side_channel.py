"""The grid in which the ranks talk."""

import math
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from precision_plugin.base import side_channel
from precision_plugin.base.ranks import Ranks, could_not_be_shared
from tests.helpers.pair import environment

RANKS = 6


@pytest.mark.parametrize(
    ("size", "lengths"),
    [(2, [2]), (8, [8]), (22, [2, 11]), (61, [61]), (64, [8, 8]), (1024, [8, 8, 8, 2])],
)
def test_every_rank_hears_from_each_once_and_in_order(size, lengths):
    lines = [list(side_channel.lines(rank, size)) for rank in range(size)]
    assert {tuple(map(len, each)) for each in lines} == {tuple(lengths)}
    heard = [[rank] for rank in range(size)]
    for axis in range(len(lengths)):
        heard = [[each for other in own[axis] for each in heard[other]] for own in lines]
    assert heard == [list(range(size))] * size


def _talk(rank, variables):
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    side_channel._LONGEST_AXIS = 3
    ranks = Ranks.world()

    total, tenths, lost = ranks.all_reduce_sum(rank, 0.1 * rank, math.nan if rank == 4 else 0)
    assert (total, math.isnan(lost)) == (15, True)
    assert ranks.gather(tenths) == [tenths] * RANKS
    assert ranks.gather("x" * 100 * rank) == ["x" * 100 * each for each in range(RANKS)]
    assert ranks.everywhere([rank != each for each in range(8)]) == [False] * RANKS + [True] * 2

    if rank < 2:  # which gloo counts as a collective of these two
        (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank)
    ranks.sync()

    def work():
        if rank == 4:
            raise ValueError("a bad batch")
        ranks.sync()

    with pytest.raises(ValueError, match="a bad batch") as caught:
        ranks.raising_together(work, lambda _: True)
    assert not could_not_be_shared(caught.value)
    assert ranks.raised_elsewhere(caught.value) == (rank != 4)
    ranks.sync()


@pytest.mark.timeout(90)
def test_six_processes_in_a_grid_of_three_by_two():
    """They are forked from one that has imported torch, since importing is most of the time."""
    torch.multiprocessing.set_forkserver_preload(["torch", "pytest"])
    variables = environment() | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS))
    torch.multiprocessing.start_processes(
        _talk, (variables,), RANKS, daemon=True, start_method="forkserver"
    )
