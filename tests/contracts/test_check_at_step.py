"""`check="step"` reads the device once for each update, and heals all that "call" heals."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from precision_plugin import Guard, SettingsError, protect
from tests.helpers import entry_points
from tests.helpers.kit import (
    LOUD,
    Predictor,
    actions,
    assert_same,
    batches,
    build,
    only,
    sgd,
    train_stock,
)

STEP = {"dtype": "fp16", "init_scale": 256, "check": "step"}
AT_STEP = [each for each in entry_points.ALL if each is not entry_points.manual]
every_entry_point = pytest.mark.parametrize("train", AT_STEP)


class Reads(TorchFunctionMode):
    """Counts the calls by which the package reads figures."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.Tensor.tolist
        return func(*args, **kwargs or {})


def with_one_loud(count, index):
    data = batches(count)
    data[index]["x"] *= 3e4
    return data


@every_entry_point
def test_one_read_whatever_the_accumulation(train):
    model, marks = build(), []
    optimizer = sgd(model)
    with Reads() as reads:
        optimizer.register_step_post_hook(lambda *_: marks.append(reads.count))
        train(model, optimizer, batches(28), accumulate=4, clip=1.0, **STEP)
    # A step with no snapshot. Clipping that we cannot see takes a second look.
    assert marks[6] - marks[5] == (2 if train is entry_points.one_line else 1)


@every_entry_point
def test_a_healthy_run_is_stock(train):
    model, reference = build(batch_norm=True), build(batch_norm=True)
    assert train(model, sgd(model), batches(12), accumulate=4, **STEP).incidents == []
    train_stock(reference, sgd(reference), batches(12), torch.float16, accumulate=4)
    assert_same(model, reference, tolerance=1e-6)


@every_entry_point
@pytest.mark.parametrize("index", [4, 5, 7])
def test_an_overflow_is_healed_at_the_step_and_loses_no_batch(train, index):
    def make():
        model = build(gain=10)
        model.middle = torch.nn.BatchNorm1d(16).to(model.hot.weight.device)
        return model

    model, reference, data = make(), make(), with_one_loud(12, index)
    guard = train(model, sgd(model), data, accumulate=4, **STEP)
    assert set(actions(guard)) == {"promote"}
    train_stock(reference, sgd(reference), data, accumulate=4)
    assert_same(model, reference, tolerance=0.01)


@every_entry_point
def test_a_scale_that_is_too_high_costs_the_steps_that_it_costs_stock(train):
    model, stock, options = build(), build(), {"accumulate": 2, "init_scale": 2**19}
    guard = train(model, sgd(model), batches(16), **STEP | options)
    assert set(actions(guard)) == {"rescale"}
    assert_same(model, train_stock(stock, sgd(stock), batches(16), torch.float16, **options))


@every_entry_point
def test_a_bad_batch_is_named_and_leaves_no_trace(train):
    model, reference, data = build(batch_norm=True), build(batch_norm=True), batches(12, bad=[5])
    guard = train(model, sgd(model), data, accumulate=4, **STEP)
    assert "['x'] holds NaN" in only(guard, "skip").message
    train_stock(reference, sgd(reference), data[:4] + data[8:], torch.float16, accumulate=4)
    assert_same(model, reference, tolerance=1e-6)


def test_with_the_loss_outside_the_model_the_call_is_healed_and_the_step_is_lost():
    model = build(Predictor, gain=10)
    guard = Guard(model, sgd(model), **STEP)
    applied = []
    for batch in with_one_loud(4, 2):
        with guard.autocast():
            loss = F.mse_loss(model(batch["x"]), batch["y"])
        guard.backward(loss)
        applied.append(guard.step().applied)
    assert applied == [True, True, False, True]
    assert "hot" in guard.promoted


def test_gradients_that_were_clipped_by_hand_are_not_made_again():
    model = build(gain=10)
    guard, data = Guard(model, sgd(model), **STEP), with_one_loud(3, 1)
    results = []
    for batch in data:
        with guard.autocast():
            guard.backward(model(batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        results.append(guard.step())
    assert [each.applied for each in results] == [True, False, True]
    assert results[2].grad_norm == pytest.approx(0.01, rel=1e-3)
    assert guard.promoted


def test_evaluation_is_still_healed_before_it_returns():
    model, (batch,) = build(Predictor, gain=LOUD), batches(1)
    guard = Guard(model, sgd(model), audit=False, **STEP)
    with torch.no_grad(), guard.autocast():
        model(batch["x"] * 0 + 1e-9)
        assert model(batch["x"]).isfinite().all()


def test_the_trainer_logs_the_loss_that_it_trained_on():
    model = build(gain=10)
    trainer = entry_points.make_hf_trainer(model, sgd(model, 0), data := with_one_loud(3, 1))
    expected = math.fsum(model(batch).item() for batch in data) / 3
    protect(trainer, **STEP)
    assert trainer.train().training_loss == pytest.approx(expected, rel=0.01)


def test_another_value_is_refused():
    model = build()
    with pytest.raises(SettingsError, match="'call', 'step'"):
        Guard(model, sgd(model), check="steps")
