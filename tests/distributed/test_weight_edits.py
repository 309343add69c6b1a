"""The ranks agree that weights are the user's, even if only one of them saw the edit."""

import math

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from precision_plugin import Guard
from precision_plugin.base.parallel import local
from tests.helpers.kit import adam, batches, build, by_closure, by_own_loop, only


def _edit_on_one_rank(wrap, step, factor):
    model = build()
    wrapped = wrap(model)
    guard = Guard(wrapped, adam(model), dtype="bf16", audit=False)
    for index, batch in enumerate(batches(55)):
        local(model.head.weight).data.mul_(factor if (index, dist.get_rank()) == (50, 1) else 1)
        local(model.hot.weight).data.mul_(math.nan if index == 51 and factor == -1 else 1)
        step(guard, wrapped, batch)
    return only(guard, "rollback").message.split("before step ")[1].split(".")[0]


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
@pytest.mark.parametrize("step", [by_closure, by_own_loop])
@pytest.mark.parametrize(("factor", "went_back_to"), [(-1, "50"), (1e4, "32")])
def test_an_edit_on_one_rank_gets_one_verdict(pair, wrap, step, factor, went_back_to):
    assert pair(_edit_on_one_rank, wrap, step, factor) == (went_back_to, went_back_to)
