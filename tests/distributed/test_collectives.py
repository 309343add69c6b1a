"""The ranks meet twice in a healthy step, and a fault between meetings still gets one verdict."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from precision_plugin import Guard
from tests.helpers.jobs import Ending, agreed, ddp, momentum, no_sync
from tests.helpers.kit import Apply, batches, build

FP16 = {"dtype": "fp16", "init_scale": 64}
either_form = pytest.mark.parametrize("form", ["closure", "own loop"])
either_check = pytest.mark.parametrize("check", ["call", "step"])


def step(form, guard, wrapped, data):
    if form == "closure":
        return guard.step(wrapped, *data)
    for batch in data:
        with no_sync(wrapped, batch is not data[-1]):
            with guard.autocast():
                loss = wrapped(batch)
            guard.backward(loss / len(data))
    return guard.step()


def _collectives(form, check, accumulate):
    def count(take_step):
        for _ in range(6):  # the next has no snapshot
            take_step()
        with torch.profiler.profile() as profile:
            take_step()
        # Not gloo's own events: its thread may close one after the profile has ended.
        return sum(event.name.startswith("c10d::") for event in profile.events())

    wrapped, data = ddp(model := build(batch_norm=True)), batches(accumulate)
    stock = count(lambda: wrapped(data[0]).backward())
    guard = Guard(wrapped, momentum(model), max_grad_norm=1.0, check=check, **FP16)
    return count(lambda: step(form, guard, wrapped, data)) - stock


@either_form
@either_check
@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_healthy_step_adds_at_most_two(pair, form, check, accumulate):
    assert pair(_collectives, form, check, accumulate) in [(1, 1), (2, 2)]


def raises_on_large_half(x):
    if x.dtype == torch.half and x.abs().max() > 100:
        raise ValueError("too large for this kernel")
    return x


def _fault_in_an_early_micro_batch(form, check, gain):
    model = build(
        gain=10, middle=nn.Sequential(Apply(raises_on_large_half)) if gain == 100 else None
    )
    wrapped = ddp(model)
    guard = Guard(wrapped, momentum(model), check=check, **FP16)
    for index in range(5):
        data = batches(3)
        data[1]["x"] *= gain if (index, dist.get_rank()) == (3, 1) else 1
        step(form, guard, wrapped, data)
    return Ending.of(guard, model)


@either_form
@either_check
@pytest.mark.parametrize(
    ("gain", "action"), [(100, "promote"), (3e4, "promote"), (torch.nan, "skip")]
)
def test_a_fault_on_one_rank_in_an_early_micro_batch(pair, form, check, gain, action):
    ending = agreed(pair(_fault_in_an_early_micro_batch, form, check, gain))
    assert set(ending.actions) == {action}
