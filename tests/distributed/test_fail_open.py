"""A means of protection that fails on one rank is given up by both, and neither hangs."""

import pytest
import torch
import torch.distributed as dist

from precision_plugin import is_replaying
from tests.helpers import jobs
from tests.helpers.jobs import Ending, agreed, data_of, ddp, momentum, new_model

LOOPS = [jobs.closure, jobs.own_loop, jobs.automatic]
SETTINGS = {"dtype": "fp16", "init_scale": 4096, "clip": None}


def _unrepeatable_on_one_rank(loop):
    def refuse(*_):
        if is_replaying() and dist.get_rank() == 1:
            raise KeyError("this batch is gone")

    model, data = new_model(), data_of(dist.get_rank(), "promote")
    model.head.register_forward_hook(refuse)
    return Ending.of(loop(model, ddp, momentum, data, 1, dict(SETTINGS)), model)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_replay_that_fails_on_one_rank_ends_as_in_stock_on_both(pair, loop):
    first, second = pair(_unrepeatable_on_one_rank, loop)
    torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)
    assert second.actions == ["failure", "rescale"]
    assert first.scale == second.scale == 2048


def _unsavable_on_one_rank(loop):
    def optimizer(model):
        made = momentum(model)
        if dist.get_rank() == 1:
            made.register_state_dict_pre_hook(lambda _: 1 / 0)
        return made

    model = new_model()
    guard = loop(model, ddp, optimizer, data_of(dist.get_rank()), 1, dict(SETTINGS))
    return Ending.of(guard, model)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_snapshot_that_fails_on_one_rank_costs_no_step(pair, loop):
    ending = agreed(pair(_unsavable_on_one_rank, loop))
    assert set(ending.actions) == {"failure"}
    jobs.assert_like_fp32(ending)
