"""What the ranks must agree on, and what one may do by itself."""

from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer

from precision_plugin import Guard, probe, upcast
from precision_plugin.base import ranks
from precision_plugin.hardware import exchange, machine
from precision_plugin.hardware.facts import Facts
from tests.helpers.devices import A100, T4
from tests.helpers.jobs import (
    Ending,
    agreed,
    assert_like_fp32,
    data_of,
    ddp,
    error_of,
    fsdp,
    momentum,
    new_model,
    whole_weights,
)

FP16 = {"dtype": "fp16", "init_scale": 4096}


def _choose():
    device = (A100, T4)[dist.get_rank()]
    with (
        patch.object(machine, "read_facts", lambda _: Facts.parse(device)),
        patch("precision_plugin.hardware.probe.with_self_test", lambda facts, *_: facts),
    ):
        model = new_model()
        return probe(devices=[device]).dtype, Guard(ddp(model), momentum(model)).dtype


def test_ranks_on_different_gpus_take_the_dtype_that_both_can_run(pair):
    assert pair(_choose) == ((torch.float16, torch.float16),) * 2
    assert [log.count("must share one dtype") for log in pair.logs] == [1, 0]


def _probe_alone():
    with patch.object(exchange, "WAIT", timedelta(seconds=1)):
        return error_of(probe) if dist.get_rank() == 1 else None


def test_a_probe_that_one_rank_stays_away_from_says_so(pair):
    assert "all must call probe()" in pair(_probe_alone)[1]
    pair.stop()


def _loaded_in_half(wrap, guard_first, prepare=upcast):
    model = new_model().half()
    start = whole_weights(model)
    if guard_first:  # it never sees the wrapper
        guard = Guard(model, momentum(model), **FP16)
        wrapped = wrap(model)
    else:
        wrapped = wrap(prepare(model))
        guard = Guard(wrapped, momentum(model), **FP16)
    for batch in data_of(dist.get_rank(), "promote"):
        guard.step(wrapped, batch)
    return Ending.of(guard, model), start


@pytest.mark.parametrize(("wrap", "guard_first"), [(ddp, False), (ddp, True), (fsdp, False)])
def test_a_model_loaded_in_fp16_and_upcast_before_wrapping(pair, wrap, guard_first):
    (first, start), (second, _) = pair(_loaded_in_half, wrap, guard_first)
    ending = agreed([first, second])
    assert ending.promoted == ["hot"]
    assert not torch.equal(ending.weights["head.weight"], start["head.weight"].float())


def test_fsdp2_needs_no_upcast_before_wrapping(pair):
    early, late = (pair(_loaded_in_half, fsdp, False, p)[0][0] for p in (upcast, nn.Module.half))
    torch.testing.assert_close(late.weights, early.weights, atol=0, rtol=0)


def _evaluate_on_one_rank():
    model = new_model(batch_norm=True)
    wrapped = ddp(model)
    guard = Guard(wrapped, momentum(model), **FP16)
    for step, batch in enumerate(data_of(dist.get_rank())):
        if (step, dist.get_rank()) == (3, 1):
            with torch.no_grad(), guard.autocast():
                assert model.eval()(batch | {"gain": 1e4}).isfinite()
            model.train()
        guard.step(wrapped, batch)
    return Ending.of(guard, model)


def test_what_one_rank_promotes_in_evaluation_reaches_the_other(pair):
    assert agreed(pair(_evaluate_on_one_rank)).promoted == ["hot"]
    assert "hot overflowed fp16" in pair.logs[0]


class Gathering(nn.Module):
    """A collective of the user's own, as a contrastive loss has."""

    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return x


def _with_a_collective_in_the_forward():
    model = new_model()
    model.drop = Gathering()
    wrapped = ddp(model)
    guard = Guard(wrapped, momentum(model), **FP16)
    for batch in data_of(dist.get_rank(), "promote"):
        with guard.autocast():
            loss = wrapped(batch)
        guard.backward(loss)
        guard.step()
    return Ending.of(guard, model)


def test_a_model_call_that_communicates_is_healed_by_both(pair):
    assert_like_fp32(agreed(pair(_with_a_collective_in_the_forward)), "promote")


def _raise_inside_fsdp():
    model = fsdp(new_model())
    guard = Guard(model, momentum(model), **FP16)
    with patch.object(ranks, "ERROR_TIMEOUT", timedelta(seconds=1)):
        guard.step(model, data_of(0)[0] | {"raises": dist.get_rank() == 1})


def test_a_rank_that_raises_while_the_other_waits_in_the_model_stops_with_the_cause(pair):
    with pytest.raises(
        pytest.fail.Exception,
        match=r"(?s)RuntimeError: value .* without overflow.*others did not come",
    ):
        pair(_raise_inside_fsdp)


def _refused(what):
    model, rank = new_model(), dist.get_rank()
    optimizer, settings = None, {}
    if what == "FSDP1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    elif what == "ZeroRedundancyOptimizer":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        settings = {"checkpoint_dir": "saved"}
    elif what == "upcast(model)":
        model = fsdp(model.half())
        with torch.no_grad():  # until its first forward, the guard can upcast the shards
            model({key: value.half() for key, value in data_of(rank)[0].items()})
    elif what == "dtype is torch.float16 on rank 0":
        settings = {"dtype": ("fp16", "bf16")[rank]}
    elif what == "one folder":
        settings = {"checkpoint_dir": f"rank-{rank}"}
    return error_of(lambda: Guard(model, optimizer or momentum(model), **settings))


@pytest.mark.parametrize(
    "what",
    [
        "FSDP1",
        "ZeroRedundancyOptimizer",
        "upcast(model)",
        "dtype is torch.float16 on rank 0",
        "one folder",
    ],
)
def test_both_ranks_refuse_by_name(pair, what):
    assert [what in message for message in pair(_refused, what)] == [True, True]
