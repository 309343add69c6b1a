"""A served model answers as it would unprotected, whatever happens to the guard."""

import math

import pytest
import torch
from torch import nn

from precision_plugin import is_replaying, protect
from tests.helpers.kit import DEVICE, LOUD, Apply, Predictor, actions, batches, build

X = batches(1)[0]["x"].half()


@torch.no_grad()
def answers(function, protected, **options):
    model = build(Predictor, middle=Apply(function), **options).eval().half()
    guard = protect(model) if protected else None
    return [model(X) for _ in range(5)], guard


@pytest.mark.parametrize("error", [AssertionError, torch.OutOfMemoryError])
def test_a_model_that_cannot_be_audited_answers(error):
    def unwatchable(x):
        if torch._C._len_torch_dispatch_stack():
            raise error("not while watched")
        return x

    ours, guard = answers(unwatchable, protected=True)
    torch.testing.assert_close(ours, answers(unwatchable, protected=False)[0], atol=0, rtol=0)
    assert actions(guard) == ["failure"]


@pytest.mark.parametrize("error", [KeyError, OSError])
def test_a_call_that_cannot_be_replayed_returns_what_stock_does(error):
    def unrepeatable(x):
        if is_replaying():
            raise error("this request is gone")
        return x

    ours, guard = answers(unrepeatable, protected=True, gain=LOUD)
    stock, _ = answers(unrepeatable, protected=False, gain=LOUD)
    torch.testing.assert_close(ours, stock, atol=0, rtol=0, equal_nan=True)
    assert "this request is gone" in guard.incidents[0].message


@torch.no_grad()
def test_a_request_that_holds_a_mask_does_not_excuse_a_later_overflow():
    model, calls = nn.Sequential(nn.Linear(2, 1, bias=False)).to(DEVICE).half().eval(), []
    model[0].weight.fill_(100)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    guard = protect(model, audit=False)

    def ask(value):
        calls.clear()
        return model(torch.tensor([[value, 1.0], [1, 1]], device=DEVICE).half())[0].item()

    assert ask(-math.inf) == -math.inf
    assert (ask(-math.inf), len(calls)) == (-math.inf, 1)
    assert ask(-1000) == -99_900
    assert actions(guard) == ["promote"]
