"""A silent fault that one rank's data brings out is promoted on both."""

import pytest
import torch
import torch.distributed as dist

from tests.helpers import jobs
from tests.helpers.jobs import SET_UPS, Ending, agreed, closure, ddp, own_loop
from tests.helpers.kit import build


class Norm(jobs.Gate):
    def forward(self, x, batch):
        if batch.get("no_room") and x.dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x * (x * x).mean(-1, keepdim=True).rsqrt().detach()


def train(loop, wrap, on_rank_1, audit=True, **options):
    model = build(jobs.Model, gain=30, **options)
    model.gate = Norm()
    data = jobs.data_of(dist.get_rank(), **(on_rank_1 if dist.get_rank() == 1 else {}))[:3]
    settings = {"dtype": "fp16", "init_scale": 256, "clip": None, "audit": audit}
    return Ending.of(loop(model, wrap, jobs.momentum, data, 1, settings), model)


@pytest.mark.parametrize(("loop", "wrap"), SET_UPS)
def test_a_fault_on_one_rank(pair, loop, wrap):
    ending = agreed(pair(train, loop, wrap, {"gain": 100}))
    assert (ending.actions, ending.promoted) == (["promote"], ["gate"])
    assert "on rank 1" in ending.messages[0]


@pytest.mark.parametrize(("loop", "wrap"), SET_UPS)
def test_a_healthy_run_is_bit_identical(pair, loop, wrap):
    model = {"batch_norm": True, "dropout": 0.1}
    on, off = (agreed(pair(train, loop, wrap, {}, audit, **model)) for audit in (True, False))
    torch.testing.assert_close(on.weights, off.weights, atol=0, rtol=0)


@pytest.mark.parametrize("loop", [closure, own_loop])
def test_one_rank_has_no_room_for_a_replay(pair, loop):
    first, second = pair(train, loop, ddp, {"no_room": True, "gain": 100})
    torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)
    assert second.actions == ["failure"]
    assert "".join(pair.logs).count("out of memory") == 1
