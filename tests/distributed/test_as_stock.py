"""No crash or hang on several ranks, where stock has none."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from precision_plugin import Guard
from tests.helpers.jobs import Ending, agreed, ddp, error_of, momentum, no_sync

FP16 = {"dtype": "fp16", "init_scale": 64}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.sometimes = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, both):
        hidden = self.always(x)
        return (self.sometimes(hidden) if both else hidden).float().square().mean()


def _with_unused_weights(form, gain):
    wrapped = ddp(model := Branching(), find_unused_parameters=True)
    guard = Guard(wrapped, momentum(model), **FP16)
    for step in range(8):
        data, both = torch.randn(2, 4, 8), step % 2 == 1
        data[0] *= gain if (step, dist.get_rank()) in [(3, 1), (4, 1)] else 1
        if form == "closure":
            guard.step(lambda x, both=both: wrapped(x, both).clamp(max=10), *data)
            continue
        for index, x in enumerate(data):
            with no_sync(wrapped, index == 0):
                with guard.autocast():
                    loss = wrapped(x, both)
                guard.backward(loss.clamp(max=10))
        guard.step()
    return Ending.of(guard, model)


@pytest.mark.parametrize("form", ["closure", "own loop"])
@pytest.mark.parametrize(("gain", "action"), [(torch.nan, "skip"), (1e6, "promote")])
def test_unused_weights_with_accumulation(pair, form, gain, action):
    assert set(agreed(pair(_with_unused_weights, form, gain)).actions) == {action}


def _gather_the_output(fits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), *[nn.LayerNorm(8)] * fits)
    wrapped, sent = ddp(model), []
    guard = Guard(wrapped, torch.optim.SGD(model.parameters(), 1e-9), **FP16)
    loss_of = torch.mean if fits else torch.std  # whose gradient an infinity spoils
    for step in range(4):
        with guard.autocast():
            views = [
                wrapped(torch.randn(4, 8) * (1e6 if (step, dist.get_rank()) == (1, 1) else 1))
                for _ in range(2)
            ]
        for view in views:
            dist.all_gather([torch.empty_like(view) for _ in range(2)], view.detach())
            sent.append(view.dtype)
        guard.backward(sum(loss_of(view.float()) for view in views))
        guard.step()
    return sent, Ending.of(guard, model)


@pytest.mark.parametrize(("fits", "actions"), [(True, ["promote"]), (False, ["promote", "skip"])])
def test_a_collective_in_the_loss_after_one_rank_has_healed(pair, fits, actions):
    (first, ending), (second, other) = pair(_gather_the_output, fits)
    assert first == second == [torch.half] * 4 + [torch.float] * 4
    assert agreed([ending, other]).actions == actions


def _join():
    wrapped = ddp(model := Branching())
    guard = Guard(wrapped, momentum(model), **FP16)

    def train():
        with wrapped.join():
            for _ in range(2 + dist.get_rank()):
                guard.step(lambda x: wrapped(x, True), torch.randn(4, 8))

    return error_of(train)


def test_uneven_inputs_are_refused_at_once_by_name(pair):
    assert all("join()" in message for message in pair(_join))
