"""`autocast`, `backward` and `step`, where the loss is the user's own code."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import Guard, PrecisionError
from tests.cases import atan2_backward
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Predictor,
    actions,
    assert_same,
    attachments,
    batches,
    build,
    sgd,
    to_device,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}


def backward(guard, predict, batch, criterion=F.mse_loss):
    with guard.autocast():
        loss = criterion(predict(batch["x"]), batch["y"])
    guard.backward(loss)


def step(guard, *arguments):
    backward(guard, *arguments)
    return guard.step()


def test_a_healthy_run_is_bit_identical_to_stock():
    stock = build(dropout=0.2, batch_norm=True)
    train_stock(stock, sgd(stock), batches(5), torch.float16)
    model = build(Predictor, dropout=0.2, batch_norm=True)
    guard = Guard(model, sgd(model), **FP16)
    for batch in batches(5):
        step(guard, model, batch)
    assert_same(model, stock)


@pytest.mark.parametrize("through", ["forward", "another method"])
def test_a_forward_fault_is_healed_before_the_output_is_returned(through):
    reference, model = build(gain=LOUD), build(Predictor, gain=LOUD)
    train_stock(reference, sgd(reference), batches(3))
    guard = Guard(model, sgd(model), **FP16)
    for batch in batches(3):
        assert step(guard, model if through == "forward" else model.predict, batch).applied
    assert guard.promoted == ["hot"]
    assert_same(model, reference, tolerance=2e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_is_healed(mode):
    model, (batch,) = build(Predictor, gain=LOUD).eval(), batches(1)
    guard = Guard(model, sgd(model), **FP16)
    with mode(), guard.autocast():
        output = model(batch["x"].clone())
    torch.testing.assert_close(output.float(), model(batch["x"]), atol=5e-3, rtol=0)
    assert attachments(model) == [("hot", "forward")]
    assert step(guard, model, batch).applied


def test_a_nan_in_evaluation_is_returned_and_explained_once(caplog):
    model = build(Predictor)
    guard = Guard(model, sgd(model), **FP16)
    with torch.no_grad(), guard.autocast():
        outputs = [model(batch["x"]) for batch in batches(2, bad=[0, 1])]
    assert all(output.isnan().any() for output in outputs)
    assert caplog.text.count("could not be healed: argument 0 holds NaN") == 1


def test_masked_logits_are_no_fault():
    class Masked(Predictor):
        def forward(self, x):
            return F.pad(self.predict(x), (0, 1), value=-math.inf)

    model = build(Masked)
    guard = Guard(model, sgd(model), **FP16)
    for batch in batches(3):
        assert step(guard, model, batch, lambda out, y: F.cross_entropy(out, y.argmax(1))).applied
    assert guard.incidents == []


def test_gradients_are_true_after_each_backward():
    reference, model = build(), build(Predictor)
    guard = Guard(model, sgd(model), **FP16)
    for batch in batches(2):
        reference(batch).backward()
        backward(guard, model, batch)
        torch.testing.assert_close(
            model.hot.weight.grad, reference.hot.weight.grad, atol=5e-3, rtol=0
        )


def test_a_scale_overflow_halves_and_drops_as_stock_does():
    stock, model = build(), build(Predictor)
    train_stock(stock, sgd(stock), batches(12), torch.float16, init_scale=2.0**20)
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=2.0**20)
    results = [step(guard, model, batch) for batch in batches(12)]
    assert actions(guard) == ["rescale"] * sum(not result.applied for result in results) != []
    assert_same(model, stock)


def test_a_backward_fault_is_traced_at_the_floor_and_the_scale_is_put_back():
    model = atan2_backward.build().to(DEVICE)
    phase = nn.Sequential()
    phase.filter, phase.phase = model.filter, model.phase
    guard = Guard(phase, sgd(phase, 1e-4), dtype="fp16", init_scale=16, audit=False)
    applied = [
        step(guard, phase, {"x": x, "y": y}, lambda a, b: 1 - (a - b).cos().mean()).applied
        for x, y in to_device(atan2_backward.batches()[:8])
    ]
    assert applied == [False] * 4 + [True] * 4
    assert (guard.promoted, guard.loss_scale) == (["phase"], 16)


def test_chained_models():
    def chain():
        torch.manual_seed(0)
        return nn.ModuleDict({"first": nn.Linear(4, 4), "second": Predictor(LOUD)}).to(DEVICE)

    reference, models, (batch,) = chain(), chain(), batches(1)
    F.mse_loss(reference.second(reference.first(batch["x"])), batch["y"]).backward()
    sgd(reference).step()
    guard = Guard(dict(models), sgd(models), **FP16)
    assert step(guard, lambda x: models.second(models.first(x)), batch).applied
    assert guard.promoted == ["second.hot"]
    assert_same(models, reference, tolerance=2e-3)


def test_a_gradient_that_the_user_spoils_is_not_applied():
    model = build(Predictor)
    guard = Guard(model, sgd(model), **FP16)
    backward(guard, model, batches(1)[0])
    model.head.weight.grad /= 0
    assert not guard.step().applied
    assert_same(model, build(Predictor))


def test_gradients_that_the_user_edits_survive_a_redo():
    data = batches(2)
    data[1]["y"] *= 1e3
    reference, model = build(), build()
    guard = Guard(model, sgd(model, 1e-4), dtype="fp16", init_scale=256, min_scale=256)
    for batch in data:
        reference(batch).backward()
        with guard.autocast():
            loss = model(batch)
        guard.backward(loss)
        for each in (reference, model):
            each.head.bias.grad *= 100
    sgd(reference, 1e-4).step()
    assert guard.step().applied
    assert set(actions(guard)) == {"promote"}
    assert_same(model, reference, tolerance=5e-3)


def test_a_kept_loss_does_not_keep_its_batch():
    model, (batch,) = build(), batches(1)
    guard = Guard(model, sgd(model), snapshot_every=None, **FP16)  # a snapshot keeps one
    batch["large"] = torch.zeros(8)
    large = weakref.ref(batch["large"])
    with guard.autocast():
        loss = model(batch)
    guard.backward(loss)
    guard.step()
    del batch
    gc.collect()
    assert large() is None


def test_the_two_forms_do_not_mix_within_a_step():
    model, (batch,) = build(), batches(1)
    guard = Guard(model, sgd(model), **FP16)
    backward(guard, model.predict, batch)
    with pytest.raises(PrecisionError, match="with no arguments"):
        guard.step(model, batch)


def test_a_backward_called_inside_autocast_leaves_fp32_modules_in_fp32():
    model, stock, (batch,) = build(), build(), batches(1)
    guard = Guard(model, sgd(model), exclude=[""], **FP16)
    with torch.autocast(DEVICE, torch.half):
        with guard.autocast():
            loss = model(batch)
        guard.backward(loss)
    guard.step()
    assert_same(model, train_stock(stock, sgd(stock), [batch]))
