"""The pure arithmetic, against torch's own."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from precision_plugin.base.ranks import ALONE
from precision_plugin.diagnosis.falling_scale import highest_finite
from precision_plugin.numerics import norms
from precision_plugin.numerics.finite import largest, non_finite
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.replay.outcome import Outcome
from tests.helpers.kit import DEVICE

rows = st.lists(st.lists(st.floats(width=32), max_size=40), min_size=1, max_size=3)


@given(st.lists(st.booleans(), max_size=30), st.integers(1, 4))
def test_the_scale_moves_as_gradscalers_does(overflows, interval):
    ours = LossScale.dynamic(2.0**40, interval, None)
    stock = torch.amp.GradScaler("cpu", 2.0**40, growth_interval=interval)
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for overflow in overflows:
        optimizer.zero_grad()
        stock.scale(weight * (math.inf if overflow else 0)).backward()
        stock.step(optimizer)
        stock.update()
        ours = ours.after_overflow() if overflow else ours.after_good_step()
        assert ours.value == stock.get_scale()


def test_the_scale_never_grows_to_infinity():
    assert LossScale(2.0**127, 1).after_good_step().value == 2.0**127


@given(st.integers(0, 40), st.integers(-1, 40))
def test_the_search_ends_on_the_highest_finite_scale(start, limit):
    tried = []

    def attempt(scale):
        tried.append(scale)
        return Outcome(0, 0 if scale <= 2.0**limit else math.inf)

    found = highest_finite(LossScale(2.0**start, 1).lower_values(), attempt)
    if start == 0 or limit < 0:
        assert found is None
    else:
        assert found[0] == tried[-1] == 2.0 ** min(start - 1, limit)
    assert len(tried) <= 10


@given(rows)
def test_the_norm_is_finite_exactly_when_every_gradient_is(values):
    weights = [torch.zeros(len(row), device=DEVICE) for row in values]
    for weight, row in zip(weights, values, strict=True):
        weight.grad = torch.tensor(row, device=DEVICE)
    flat = [value for row in values for value in row]
    _, norm = norms.read(ALONE, [], weights)
    if all(map(math.isfinite, flat)):
        assert norm == pytest.approx(math.hypot(*flat), rel=1e-5, abs=1e-18)
    else:
        assert not math.isfinite(norm)


@given(rows, st.sampled_from([torch.half, torch.bfloat16, torch.float]))
def test_non_finite_agrees_with_isfinite(values, dtype):
    named = {str(i): torch.tensor(row, device=DEVICE).to(dtype) for i, row in enumerate(values)}
    assert non_finite(named) == [name for name, t in named.items() if not t.isfinite().all()]


@pytest.mark.parametrize("where", [0, 17, 18, 39])
def test_one_value_is_found_among_tensors_that_are_checked_together(where):
    dtypes, sizes = (torch.float16, torch.float32), (4096, 1, 4097, 4096, 4096)
    named = {str(i): torch.ones(sizes[i % 5], dtype=dtypes[i % 2]) for i in range(40)}
    named[str(where)][-1] = -9
    assert (non_finite(named), largest(named.values())) == ([], 9)
    named[str(where)][-1] = torch.nan
    assert non_finite(named) == [str(where)]
    assert str(largest(named.values())) == "nan"
