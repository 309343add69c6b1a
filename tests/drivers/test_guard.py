"""`guard.step(loss_fn, ...)`, with the things that real training loops contain."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import Guard, PrecisionError, SettingsError
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Predictor,
    actions,
    adam,
    assert_same,
    attachments,
    batches,
    build,
    only,
    sgd,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}


def test_the_result_has_the_mean_loss_the_true_norm_and_the_outputs():
    reference, data = build(Predictor), batches(2)
    loss = sum(F.mse_loss(reference(b["x"]), b["y"]) for b in data) / 2
    loss.backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    model = build(Predictor)

    def loss_fn(batch):
        output = model(batch["x"])
        return F.mse_loss(output, batch["y"]), output

    result = Guard(model, sgd(model), max_grad_norm=0.01, **FP16).step(loss_fn, *data)
    assert result.applied
    assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=2e-3)
    for output, batch in zip(result.outputs, data, strict=True):
        torch.testing.assert_close(output.float(), reference(batch["x"]), atol=5e-3, rtol=0)
        assert not output.requires_grad
    assert all(p.grad is None for p in model.parameters())


def test_a_closure_may_take_no_batch_and_return_a_mapping():
    model, (batch,) = build(gain=LOUD), batches(1)
    guard = Guard(model, sgd(model), **FP16)
    result = guard.step(lambda: {"loss": model(batch), "note": "kept"})
    assert (result.applied, result.outputs[0]["note"], guard.promoted) == (True, "kept", ["hot"])


def test_the_scheduler_moves_only_with_the_weights():
    model = build(gain=LOUD)
    optimizer = sgd(model, lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    guard = Guard(model, optimizer, scheduler, dtype="fp16", init_scale=2.0**30)
    results = [guard.step(model, batch) for batch in batches(4, bad=[1])]
    assert [result.applied for result in results] == [True, False, True, True]
    assert math.isnan(results[1].loss)
    assert scheduler.get_last_lr() == [1e-3 / 8]


def test_a_run_of_bad_batches_leaves_the_scale_alone():
    model = build()
    guard = Guard(model, sgd(model), **FP16)
    for batch in batches(30, bad=range(30)):
        guard.step(model, batch)
    assert (guard.loss_scale, actions(guard)) == (256, ["skip"] * 30)


def test_the_scale_stops_at_its_floor():
    model = build()
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=2.0**24, min_scale=2.0**22)
    assert [guard.step(model, batch).applied for batch in batches(3)] == [False, False, True]
    assert guard.loss_scale >= 2.0**22
    assert "head" in guard.promoted


class Tied(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embed = nn.Embedding(10, 8, sparse=sparse)
        self.head = nn.Linear(8, 10, bias=False)
        if not sparse:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.embed(tokens)), (tokens + 1) % 10)


def tokens(count):
    return [torch.arange(start, start + 12, device=DEVICE) % 7 for start in range(count)]


def test_tied_half_weights_stay_tied():
    stock, model = build(Tied).half().float(), build(Tied).half()
    train_stock(stock, adam(stock), tokens(4), torch.float16)
    guard = Guard(model, adam(model), **FP16)
    for batch in tokens(4):
        guard.step(model, batch)
    assert model.head.weight is model.embed.weight
    assert_same(model, stock)


@pytest.mark.parametrize("overflows", [False, True])
def test_sparse_gradients_are_checked_unscaled_and_clipped(overflows):
    dense, model = build(Tied, sparse=True), build(Tied, sparse=True)
    dense.embed.sparse = False
    train_stock(dense, sgd(dense, 1), tokens(4), accumulate=2, clip=0.1)
    guard = Guard(model, sgd(model, 1), max_grad_norm=0.1, dtype="fp16", init_scale=256)
    if overflows:
        assert not guard.step(lambda batch: model(batch) * 1e6, tokens(1)[0]).applied
    guard.step(model, *tokens(4)[:2])
    guard.step(model, *tokens(4)[2:])
    assert_same(model, dense, tolerance=1e-3)


def test_several_optimizers_step_together():
    model = build(Tied, sparse=True)
    optimizers = [torch.optim.SparseAdam(model.embed.parameters()), adam(model.head)]
    assert Guard(model, optimizers, **FP16).step(model, tokens(1)[0]).applied
    fresh = build(Tied, sparse=True)
    assert not any(map(torch.equal, model.parameters(), fresh.parameters()))


def test_a_dict_of_models_names_modules_by_their_key():
    class Teacher(Predictor):
        """Of another class than its student, and so no twin."""

    teacher = build(Teacher, gain=LOUD).half().requires_grad_(False)
    student = build(Predictor).half()
    guard = Guard({"teacher": teacher, "student": student}, adam(student), **FP16)
    result = guard.step(lambda b: F.mse_loss(student(b["x"]), teacher(b["x"])), batches(1)[0])
    assert (result.applied, guard.promoted[0]) == (True, "teacher.hot")
    assert (teacher.hot.weight.dtype, student.hot.weight.dtype) == (torch.half, torch.float)


def test_a_weight_outside_the_model_is_unscaled_too():
    model, gain = build(), nn.Parameter(torch.ones((), device=DEVICE))
    guard = Guard(model, torch.optim.SGD([*model.parameters(), gain], 0.1), **FP16)
    result = guard.step(lambda batch: gain * model(batch), batches(1)[0])
    assert gain.item() == pytest.approx(1 - 0.1 * result.loss)


def test_a_half_layer_that_is_unfrozen_later_gets_a_master():
    model = build().half()
    model.embed.requires_grad_(False)
    optimizer = adam(model)
    guard = Guard(model, optimizer, **FP16)
    guard.step(model, batches(1)[0])
    assert model.embed.weight.dtype == torch.half
    optimizer.add_param_group({"params": model.embed.requires_grad_().parameters()})
    assert guard.step(model, batches(1)[0]).applied
    assert model.embed.weight.dtype == torch.float
    assert model.embed.weight.isfinite().all()


def test_a_model_may_move_after_the_guard_is_made():
    model = build(gain=LOUD).cpu()
    guard = Guard(model, sgd(model), **FP16)
    model.to(DEVICE)
    assert guard.step(model, batches(1)[0]).applied
    assert guard.promoted == ["hot"]


def test_lazy_modules():
    model = build(gain=LOUD, middle=nn.LazyBatchNorm1d())
    guard = Guard(model, sgd(model), **FP16)
    assert all(guard.step(model, batch).applied for batch in batches(3))
    assert "hot" in guard.promoted
    assert model.middle.running_mean.isfinite().all()
    assert model.middle.num_batches_tracked == 3


def test_incidents_go_to_the_log(caplog):
    model = build(gain=LOUD)
    guard = Guard(model, sgd(model), **FP16)
    guard.step(model, batches(1)[0])
    assert [m for m in caplog.messages if m.startswith("step")] == [only(guard, "promote").message]


def test_close_leaves_nothing_and_ends_the_guard():
    model = build(gain=LOUD)
    guard = Guard(model, sgd(model), exclude=[nn.LayerNorm], **FP16)
    guard.step(model, batches(1)[0])
    assert attachments(model) == [("hot", "forward"), ("norm", "forward")]
    guard.close()
    assert attachments(model) == []
    with pytest.raises(PrecisionError, match="closed"):
        guard.step(model, batches(1)[0])


def test_misuse_says_what_to_do():
    model, (batch,) = build(Predictor), batches(1)
    guard = Guard(model, sgd(model), **FP16)
    with pytest.raises(PrecisionError, match=r"scalar loss.*shape \(16, 2\)"):
        guard.step(model, batch["x"])
    with pytest.raises(PrecisionError, match=r"call guard\.backward\(loss\)"):
        guard.step(model(batch["x"]).sum())
    with pytest.raises(PrecisionError, match="nothing to step"):
        guard.step()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda m: ([m], sgd(m)), "must be an nn.Module"),
        (lambda m: (m, None), "must be a torch Optimizer"),
        (lambda m: (m, torch.optim.SGD), "must be a torch Optimizer"),
        (lambda m: (m, sgd(m), 1.0), "scheduler must have a step"),
        (lambda m: (m, sgd(m), None, -1), "max_grad_norm=-1"),
        (lambda m: (m, o := sgd(m), torch.optim.lr_scheduler.ReduceLROnPlateau(o)), "a metric"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(arguments, cause):
    model = build()
    with pytest.raises(SettingsError, match=cause):
        Guard(*arguments(model), exclude="hot")
    assert attachments(model) == []
