"""Each recipe, with and without protection: healthy, on harder data, and with an overflow."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests.helpers import entry_points
from tests.helpers.kit import actions, batches, build, sgd, train_stock
from tests.recipes import tasks

pytestmark = [
    pytest.mark.parametrize("recipe", tasks.ALL),
    pytest.mark.parametrize(
        "train", [entry_points.closure, entry_points.automatic, entry_points.accelerate]
    ),
]

OVERFLOWS = 3e3


def state_of(model):
    return model.state_dict(), model.kept(), model.calls, torch.get_rng_state()


def lightning_has_the_cache_on():
    """Autocast's weight cache decides the last bits, and only older Trainers have it on."""
    with MixedPrecision("bf16-mixed", "cpu").forward_context():
        return torch.is_autocast_cache_enabled()


def compare(train, recipe, make_data, dtype, stock_dtype, tolerance, lr=0.01):
    """Return what the guard did."""
    stock = build(recipe)
    cache = train is not entry_points.automatic or lightning_has_the_cache_on()
    expected = state_of(train_stock(stock, sgd(stock, lr), make_data(), stock_dtype, cache=cache))
    model = build(recipe)
    guard = train(model, sgd(model, lr), make_data(), dtype=dtype, init_scale=256)
    torch.testing.assert_close(state_of(model), expected, atol=tolerance, rtol=tolerance)
    return actions(guard)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_healthy(train, recipe, dtype):
    assert compare(train, recipe, lambda: batches(6), dtype, dtype, tolerance=0) == []


def test_on_harder_data(train, recipe):
    def make_data():
        data = batches(42)
        return data[:14] + [batch | {"y": 10 * batch["y"]} for batch in data[14:]]

    bf16 = torch.bfloat16
    assert compare(train, recipe, make_data, bf16, bf16, tolerance=0, lr=1e-4) == []


@pytest.mark.parametrize("step", [0, 4])
def test_with_an_overflow(train, recipe, step):
    def make_data():
        data = batches(6)
        data[step]["gain"] = OVERFLOWS
        return data

    done = compare(train, recipe, make_data, torch.float16, torch.float32, tolerance=0.01)
    assert set(done) == {"promote"}
