"""The gradients decide: a NaN that never reaches them costs nothing."""

import math

import pytest
import torch
import torch.nn.functional as F

from precision_plugin import Guard
from tests.helpers import entry_points as ways
from tests.helpers.kit import (
    LOUD,
    Net,
    Predictor,
    actions,
    adam,
    assert_same,
    batches,
    build,
    only,
    train_stock,
)


class Detector(Net):
    """Its second term is a mean over the positives, and some batches have none."""

    def forward(self, batch):
        predicted, positive = self.predict(batch["x"]).float(), batch["positive"]
        box = F.mse_loss(predicted[positive, 1], batch["y"][positive, 1])
        return F.mse_loss(predicted[:, 0], batch["y"][:, 0]) + box


class Forecaster(Predictor):
    """Hands the gaps in its input on to its output."""

    def forward(self, x):
        return x[:, :2] + self.predict(x.nan_to_num(0.0))


def with_background(count, first=1):
    data = batches(count)
    for index, batch in enumerate(data):
        batch["positive"] = (batch["x"][:, 0] > 0) & (index % 3 != first)
    return data


@pytest.mark.parametrize("train", ways.ALL)
@pytest.mark.parametrize(
    ("dtype", "init_scale", "accumulate", "first"),
    [
        (torch.bfloat16, 1, 1, 1),
        (torch.bfloat16, 1, 3, 0),
        (torch.float16, 256, 2, 1),
        (torch.float16, 2**20, 1, 0),  # the first such loss meets an overflow of the scale
    ],
)
def test_a_nan_loss_with_sound_gradients_trains_as_in_stock(
    train, dtype, init_scale, accumulate, first, caplog
):
    data, options = with_background(12, first), {"init_scale": init_scale, "accumulate": accumulate}
    stock = build(Detector, batch_norm=True, dropout=0.1)
    train_stock(stock, adam(stock), data, dtype, **options)
    model = build(Detector, batch_norm=True, dropout=0.1)
    guard = train(model, adam(model), data, dtype=dtype, **options)
    assert_same(model, stock)
    assert set(actions(guard)) <= {"rescale"}
    assert caplog.text.count("does not reach its gradients") == 1


@pytest.mark.parametrize("train", ways.ALL)
def test_it_is_looked_into_only_once(train):
    model, calls, data = build(Detector), [], with_background(12)
    model.embed.register_forward_hook(lambda *_: calls.append(1))
    train(model, adam(model), data, dtype="bf16")
    assert len(calls) <= len(data) + 6


@pytest.mark.parametrize("train", ways.ALL)
def test_it_does_not_excuse_bad_data(train):
    model, data = build(Detector, batch_norm=True), with_background(8)
    data[5]["x"][0, 1] = math.nan
    guard = train(model, adam(model), data, dtype="bf16")
    assert "holds NaN" in only(guard, "skip").message
    assert all(each.isfinite().all() for each in model.state_dict().values())


@pytest.mark.parametrize("train", ways.ALL)
def test_an_overflow_behind_it_is_still_healed(train):
    model, data = build(Detector, LOUD), with_background(6, first=0)
    guard = train(model, adam(model), data, dtype="fp16", init_scale=16)
    assert ways.promoted(guard) == ["hot"]


@pytest.mark.parametrize("heal", [True, False])
def test_a_loss_that_only_half_precision_spoils_is_healed_or_reported(heal):
    model = build(Predictor)
    guard = Guard(model, adam(model), dtype="fp16", init_scale=16, heal=heal)

    def loss_fn(batch):
        predicted = model(batch["x"])
        return F.mse_loss(predicted, batch["y"]) + (predicted.detach().abs() * 6e4 * 100).mean()

    result = guard.step(loss_fn, batches(1)[0])
    assert (result.applied, math.isfinite(result.loss)) == (True, heal)
    assert set(actions(guard)) == {"promote" if heal else "warning"}


def test_an_overflow_that_cannot_be_seen_past_is_dropped_as_in_stock():
    """The criterion is a call of its own, so nothing shows the model's unscaled gradients."""

    def loss_of(parts, batch):
        predicted, labels = parts["net"](batch["x"]), batch["positive"].long() * 101 - 100
        return F.mse_loss(predicted, batch["y"]) + parts["criterion"](predicted, labels)

    def parts():
        return torch.nn.ModuleDict(
            {"net": build(Predictor), "criterion": torch.nn.CrossEntropyLoss()}
        )

    stock, ours, data = parts(), parts(), with_background(10)
    stock.forward = lambda batch: loss_of(stock, batch)
    train_stock(stock, adam(stock), data, torch.float16, init_scale=2**20)
    guard = Guard(ours, adam(ours), dtype="fp16", init_scale=2**20)
    for batch in data:
        with guard.autocast():
            loss = loss_of(ours, batch)
        guard.backward(loss)
        guard.step()
    assert set(actions(guard)) == {"rescale"}
    assert_same(ours, stock)


def forecast(model, steps):
    guard, calls = Guard(model, adam(model), dtype="fp16", init_scale=16), []
    model.embed.register_forward_hook(lambda *_: calls.append(1))
    for batch in batches(steps):
        batch["x"][::2, 0] = math.nan
        known = ~batch["x"][:, :2].isnan()
        with guard.autocast():
            loss = F.mse_loss(model(batch["x"])[known], batch["y"][known])
        guard.backward(loss)
        assert guard.step().applied
    return guard, calls, batch


def test_missing_values_that_the_loss_masks_are_learned_once():
    model = build(Forecaster)
    guard, calls, batch = forecast(model, steps=10)
    with guard.autocast(), torch.no_grad():
        model(batch["x"])
    assert not guard.incidents
    assert len(calls) <= 11 + 3


def test_an_overflow_beside_missing_values_is_not_blamed_on_them():
    guard, *_ = forecast(build(Forecaster, LOUD), steps=4)
    assert "hot overflowed fp16" in only(guard, "promote").message
