"""An overflow of the loss scale costs what it costs in stock, and no more."""

import math

import pytest
import torch
from accelerate import GradScalerKwargs
from torch import nn

from precision_plugin import Guard, RecoveryError, protect
from tests.helpers import entry_points as ways
from tests.helpers.kit import (
    DEVICE,
    Apply,
    Net,
    Predictor,
    actions,
    adam,
    assert_same,
    batches,
    build,
    only,
    sgd,
    train_stock,
)

every_way = pytest.mark.parametrize("train", ways.ALL)


class Summed(Net):
    def forward(self, batch):
        return (self.predict(batch["x"]).float() - 1e4 * batch["y"]).square().sum()


class SteepBackward(torch.autograd.Function):
    """The identity, whose backward passes through a value that no scale keeps inside fp16."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (grad.new_full((), 6e4) * 2) / 1.2e5


def count_calls(model):
    calls = []
    model.embed.register_forward_hook(lambda *_: calls.append(1))
    return calls


def own_loss(model, optimizer, data, **settings):
    """The loss is formed outside any module."""
    guard = Guard(model, optimizer, **settings)
    for batch in data:
        with guard.autocast():
            loss = type(model).forward(model, batch)
        guard.backward(loss)
        guard.step()
    return guard


@every_way
@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (2, 0.5)])
def test_each_batch_runs_once_and_the_bits_are_stocks(train, accumulate, clip):
    data, options = batches(24), {"accumulate": accumulate, "clip": clip, "init_scale": 2**20}
    stock = build(batch_norm=True, dropout=0.1)
    train_stock(stock, adam(stock), data, torch.float16, **options)
    model = build(batch_norm=True, dropout=0.1)
    calls = count_calls(model)
    guard = train(model, adam(model), data, dtype="fp16", **options)
    assert actions(guard).count("rescale") >= 3
    assert set(actions(guard)) == {"rescale"}
    assert len(calls) == len(data)
    assert_same(model, stock)


@pytest.mark.parametrize("train", [*ways.ALL, own_loss])
def test_the_floor_gives_way_to_a_summed_loss(train):
    stock, model, data = build(Summed), build(Summed), batches(40)
    train_stock(stock, adam(stock), data, torch.float16, init_scale=64)
    guard = train(model, adam(model), data, dtype="fp16", init_scale=64)
    assert guard.loss_scale < 1
    assert_same(model, stock)


def test_a_floor_that_the_user_set_holds():
    model = build(Summed)
    guard = ways.closure(model, adam(model), batches(12), dtype="fp16", init_scale=4, min_scale=1)
    assert guard.loss_scale >= 1
    assert guard.promoted


@pytest.mark.parametrize("train", [*ways.ALL, own_loss])
def test_a_fault_in_the_backward_is_healed_and_the_scale_put_back(train):
    model = build(middle=Apply(SteepBackward.apply))
    guard = train(model, sgd(model), batches(12), dtype="fp16", init_scale=64)
    assert actions(guard)[:6] == ["rescale"] * 6
    assert only(guard, "promote").step == 6
    assert guard.loss_scale == 64


def test_a_scale_that_has_worked_falls_only_to_a_sixteenth_before_the_diagnosis():
    model = build(middle=Apply(lambda x: x))
    guard = ways.closure(model, sgd(model), batches(3), dtype="fp16", init_scale=1024)
    model.middle.function = SteepBackward.apply
    applied = [guard.step(model, batch).applied for batch in batches(6)]
    assert applied == [False] * 4 + [True] * 2
    assert guard.promoted == ["middle"]
    assert guard.loss_scale == 1024


def test_a_gradient_that_nothing_repairs_ends_the_run_with_its_cause():
    model = build(middle=Apply(lambda x: x + (x * 0).sqrt()))
    with pytest.raises(RecoveryError, match="fails in fp32 too"):
        ways.closure(model, sgd(model), batches(30), dtype="fp16", init_scale=64, max_skips=3)


@pytest.mark.parametrize("own_loop", [False, True])
def test_the_scheduler_moves_on_an_overflow_but_not_on_a_skip(own_loop):
    model = build()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    guard = Guard(model, optimizer, scheduler, dtype="fp16", init_scale=2**24)
    for batch in batches(3, bad=[1]):
        if own_loop:
            with guard.autocast():
                loss = model(batch)
            guard.backward(loss)
        guard.step(*([] if own_loop else [model, batch]))
    assert actions(guard) == ["rescale", "skip", "rescale"]
    assert scheduler.last_epoch == 2


@pytest.mark.parametrize(("init_scale", "bad"), [(2**24, []), (256, [0])])
def test_a_lost_step_leaves_gradients_to_look_at(init_scale, bad):
    accelerator, model = ways.make_accelerator(), build()
    protect(accelerator, dtype="fp16", init_scale=init_scale)
    model, optimizer = accelerator.prepare(model, sgd(model))
    accelerator.backward(model(batches(1, bad)[0]))
    assert not math.isfinite(sum(weight.grad.norm() for weight in model.parameters()))
    accelerator.clip_grad_value_(model.parameters(), 1.0)  # which makes infinity finite
    optimizer.step()
    assert optimizer.step_was_skipped
    assert_same(model, build())


def test_a_loop_that_does_not_zero_after_an_overflow_keeps_no_nan():
    accelerator, model = ways.make_accelerator(), build()
    guard = protect(accelerator, dtype="fp16", init_scale=2**19)
    model, optimizer = accelerator.prepare(model, sgd(model))
    for batch in batches(8):
        accelerator.backward(model(batch))
        optimizer.step()
        if not optimizer.step_was_skipped:
            optimizer.zero_grad()
    assert set(actions(guard)) == {"rescale"}
    assert not optimizer.step_was_skipped


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_only_the_optimizer_that_overflowed_stands_still(order):
    accelerator = ways.make_accelerator()
    guard = protect(accelerator, dtype="fp16", init_scale=256)
    models = [accelerator.prepare(build()), accelerator.prepare(build())]
    optimizers = [accelerator.prepare(sgd(each)) for each in models]
    (batch,) = batches(1)
    accelerator.backward(models[0](batch) + 1e6 * models[1](batch))
    for index in order:
        optimizers[index].step()
    assert [each.step_was_skipped for each in optimizers] == [False, True]
    assert not torch.equal(models[0].head.weight, build().head.weight)
    assert_same(models[1], build())
    assert guard.loss_scale == 128


def test_accelerates_own_factors_move_the_scale():
    options = {"init_scale": 2**20, "growth_factor": 3, "backoff_factor": 0.3, "growth_interval": 2}
    accelerator = ways.make_accelerator(kwargs_handlers=[GradScalerKwargs(**options)])
    guard, scaler = protect(accelerator, dtype="fp16"), torch.amp.GradScaler(DEVICE, **options)
    stock, model = build(), accelerator.prepare(build())
    theirs, ours = sgd(stock), accelerator.prepare(sgd(model))
    for batch in batches(12):
        with torch.autocast(DEVICE, torch.float16):
            loss = stock(batch)
        scaler.scale(loss).backward()
        scaler.step(theirs), scaler.update(), theirs.zero_grad()
        accelerator.backward(model(batch))
        ours.step(), ours.zero_grad()
        assert guard.loss_scale == scaler.get_scale()
    assert_same(model, stock)


def test_an_overflow_that_no_step_followed_leaves_nothing_on_the_optimizer():
    model, (batch,) = build(), batches(1)
    guard = Guard(model, optimizer := sgd(model), dtype="fp16", init_scale=2**24)
    with guard.autocast():
        loss = model(batch)
    guard.backward(loss)
    guard.close()
    optimizer.zero_grad()
    stock = build()
    assert_same(train_stock(model, optimizer, [batch]), train_stock(stock, sgd(stock), [batch]))


def test_a_bare_optimizer_is_not_given_an_overflow():
    class Bare(ways.ManualTask):
        def training_step(self, batch):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(self.model(batch))
            optimizer.step()

    stock, model, data = build(), build(), batches(10)
    train_stock(stock, adam(stock), data, torch.float16, init_scale=2**20)
    trainer = ways.make_trainer(precision=ways.fp16(init_scale=2**20))
    trainer.fit(Bare(model, adam(model)), ways.loader(data))
    assert_same(model, stock)


@pytest.mark.parametrize("train", [ways.closure, ways.own_loop])
@pytest.mark.parametrize("init_scale", [256, 300])
@pytest.mark.parametrize("fused", [False, True])
def test_clipping_has_the_bits_of_torchs(train, init_scale, fused):
    def optimizer(model):  # in another order than the model's
        return torch.optim.Adam(list(model.parameters())[::-1], 1e-2, fused=fused)

    stock, model, data = build(), build(), batches(8)
    train_stock(stock, optimizer(stock), data, torch.float16, init_scale, clip=0.3)
    train(model, optimizer(model), data, clip=0.3, dtype="fp16", init_scale=init_scale)
    assert_same(model, stock)


def test_each_network_of_a_gan_can_have_its_own_guard():
    generator, critic = build(Predictor), nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1)).to(DEVICE)
    first, second = (Guard(x, sgd(x), dtype="fp16", init_scale=16) for x in (generator, critic))
    before = generator.head.weight.clone()
    with first.autocast():
        fake = generator(batches(1)[0]["x"])
    with second.autocast():
        loss = critic(fake).mean()
    first.backward(loss)
    assert first.step().applied
    assert not torch.equal(generator.head.weight, before)
