"""What holds whichever way a run is started."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from precision_plugin import RecoveryError, SettingsError
from tests.helpers import entry_points
from tests.helpers.entry_points import promoted
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Net,
    actions,
    adam,
    assert_same,
    attachments,
    batches,
    build,
    only,
    output_dtypes,
    sgd,
    train_stock,
)

pytestmark = pytest.mark.parametrize("train", entry_points.ALL)

FP16 = {"dtype": "fp16", "init_scale": 256}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_healthy_run_is_bit_identical_to_stock(train, dtype, accumulate):
    stock = build(dropout=0.2, batch_norm=True)
    train_stock(stock, adam(stock), batches(12), dtype, accumulate=accumulate)
    model = build(dropout=0.2, batch_norm=True)
    guard = train(model, adam(model), batches(12), accumulate, dtype=dtype, init_scale=256)
    assert_same(model, stock)
    assert (guard.promoted, guard.incidents) == ([], [])
    assert dtype == torch.float32 or attachments(model) == []


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_matches_stock(train, fused):
    models = build(), build()
    optimizers = [torch.optim.SGD(m.parameters(), 0.5, fused=fused) for m in models]
    train_stock(models[0], optimizers[0], batches(5), torch.float16, clip=0.1)
    train(models[1], optimizers[1], batches(5), clip=0.1, **FP16)
    assert_same(*models, tolerance=1e-3)


def test_fused_adam_matches_stock(train):
    stock, model = build(), build()
    train_stock(stock, adam(stock, fused=True), batches(5), torch.float16)
    train(model, adam(model, fused=True), batches(5), **FP16)
    assert_same(model, stock)


def test_the_scale_grows(train):
    model = build()
    guard = train(model, sgd(model), batches(7), dtype="fp16", init_scale=4, growth_interval=3)
    assert guard.loss_scale == 16


@pytest.mark.parametrize("accumulate", [1, 3])
def test_an_overflow_is_healed_and_trains_as_fp32_does(train, accumulate):
    reference, model = build(gain=LOUD), build(gain=LOUD)
    train_stock(reference, sgd(reference), batches(6), accumulate=accumulate)
    dtypes = output_dtypes(model)
    guard = train(model, sgd(model), batches(6), accumulate, **FP16)
    assert (promoted(guard), actions(guard)) == (["hot"], ["promote"])
    assert (dtypes["embed"], dtypes["hot"], dtypes["head"]) == (torch.half, torch.float, torch.half)
    assert_same(model, reference, tolerance=2e-3)


def test_an_overflow_late_in_a_window_keeps_the_earlier_gradients(train):
    data = batches(3)
    data[2]["x"] *= 100
    reference, model = build(gain=5e3), build(gain=5e3)
    train_stock(reference, sgd(reference), data, accumulate=3)
    guard = train(model, sgd(model), data, 3, **FP16)
    assert (promoted(guard), actions(guard)) == (["hot"], ["promote"])
    assert_same(model, reference, tolerance=2e-3)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_a_skip_leaves_no_trace(train, dtype):
    data = batches(6, bad=[2])
    clean = build(dropout=0.2, batch_norm=True)
    expected = train(clean, adam(clean), data[:2] + data[3:], dtype=dtype, init_scale=256)
    model = build(dropout=0.2, batch_norm=True)
    guard = train(model, adam(model), data, dtype=dtype, init_scale=256)
    assert_same(model, clean)
    assert (actions(guard), guard.loss_scale) == (["skip"], expected.loss_scale)
    assert only(guard, "skip").step == 2
    assert "['x'] holds NaN" in only(guard, "skip").message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_train_as_fp32_masters(train, dtype):
    stock, model = build(batch_norm=True).to(dtype).float(), build(batch_norm=True).to(dtype)
    train_stock(stock, adam(stock), batches(4), dtype)
    guard = train(model, adam(model), batches(4), dtype=dtype, init_scale=256)
    assert actions(guard) == ["upcast"]
    assert_same(model, stock)


def test_an_excluded_module_needs_no_healing(train):
    model = build(gain=LOUD)
    guard = train(model, sgd(model), batches(2), exclude=["hot"], **FP16)
    assert (guard.promoted, guard.incidents) == ([], [])


def test_without_healing_it_prints_the_entry_and_skips(train):
    model = build(gain=LOUD)
    guard = train(model, sgd(model), batches(1), heal=False, **FP16)
    assert (guard.promoted, actions(guard)) == ([], ["skip"])
    assert 'hot"]' in only(guard, "skip").message
    assert_same(model, build(gain=LOUD))


def test_non_finite_weights_are_rolled_back(train):
    model = build()
    optimizer = adam(model)

    def corrupt(*_):
        if optimizer.state[model.head.bias]["step"] == 6 and not done:
            done.append(model.head.weight.data.fill_(math.nan))

    done = []
    optimizer.register_step_post_hook(corrupt)
    data = batches(9)
    guard = train(model, optimizer, data, **FP16)
    # Steps 4 and 5 came after the snapshot, and step 6 met the damage.
    stock = build()
    train_stock(stock, adam(stock), data[:4] + data[7:], torch.float16)
    assert (actions(guard), guard.promoted) == (["rollback"], [])
    assert_same(model, stock)


def test_a_spent_budget_stops_with_the_cause_and_saves(train, tmp_path):
    model, stock = build(), build()
    data = batches(9, bad=range(2, 9))
    with pytest.raises(RecoveryError, match=r"(?s)max_skips=3.*\['x'\] holds NaN.*000001-step-5"):
        train(model, adam(model), data, max_skips=3, checkpoint_dir=tmp_path / "good", **FP16)
    assert_same(model, train_stock(stock, adam(stock), data[:2], torch.float16))
    (path,) = (tmp_path / "good").rglob("state.pt")
    saved = torch.load(path, weights_only=True)["model"]
    assert all(map(torch.equal, saved.values(), (p.cpu() for p in model.parameters())))


class Raises(nn.Module):
    def __init__(self, error, on_call):
        super().__init__()
        self.error, self.on_call = error, on_call
        self.calls = itertools.count(1)  # no replay can rewind an iterator

    def forward(self, x):
        if next(self.calls) >= self.on_call:
            raise self.error
        return x


@pytest.mark.parametrize(
    ("error", "gain", "on_call"),
    [
        (KeyError("mine"), 1, 2),
        (RuntimeError("expected scalar type Half but found Float"), 1, 1),
        (KeyError("mine, in a replay"), LOUD, 2),
    ],
)
def test_the_users_exception_passes_through_and_nothing_is_left(train, error, gain, on_call):
    model = build(gain=gain, middle=Raises(error, on_call))
    with pytest.raises(type(error)) as caught:
        train(model, sgd(model), batches(3), **FP16)
    assert caught.value is error
    assert attachments(model) == []
    assert _get_current_dispatch_mode() is None
    assert not torch.is_autocast_enabled(DEVICE)
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize(
    ("settings", "make_optimizer", "cause"),
    [
        ({"init_scael": 2}, sgd, "Did you mean 'init_scale'"),
        ({"dtype": "fp61"}, sgd, "dtype='fp61'"),
        ({"exclude": ["hott"]}, sgd, "'hott' matches no module. Did you mean 'hot'"),
        ({}, lambda _: sgd(build(Net)), "holds none of the model's"),
    ],
)
def test_bad_input_is_refused_before_step_one(train, settings, make_optimizer, cause):
    model = build(middle=Raises(AssertionError("a forward ran"), 1))
    with pytest.raises(SettingsError, match=cause):
        train(model, make_optimizer(model), batches(1), **settings)


def test_the_backward_of_an_fp32_module_is_in_fp32_too(train):
    model, stock = build(), build()
    train(model, sgd(model), batches(3), exclude=[""], **FP16)
    assert_same(model, train_stock(stock, sgd(stock), batches(3)))
