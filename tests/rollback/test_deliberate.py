"""What the user meant is never taken for damage, and never undone."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.tuner import Tuner
from torch import nn

from precision_plugin import Guard, SafeMixedPrecision
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import (
    DEVICE,
    Net,
    actions,
    adam,
    assert_same,
    batches,
    build,
    by_closure,
    by_own_loop,
    only,
    sgd,
    train_stock,
)

BF16 = {"dtype": "bf16", "audit": False}
each_way = pytest.mark.parametrize("step", [by_closure, by_own_loop])


class Weighted(Net):
    """Its buffer `weight` scales a second loss, and starts at zero."""

    def __init__(self, shape=()):
        super().__init__()
        self.register_buffer("weight", torch.zeros(shape))

    def forward(self, batch):
        errors = (self.predict(batch["x"]).float() - 5 * batch["x"][:, :2].abs()).square()
        return super().forward(batch) + (self.weight * errors).mean()


EDITS = {
    "in place": lambda model: model.weight.fill_(10),
    "through data": lambda model: model.weight.data.fill_(10),
    "replaced": lambda model: setattr(model, "weight", torch.full_like(model.weight, 10)),
}


@each_way
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_loss_weight_in_a_buffer_causes_no_rollback_and_outlives_one(shape, edit, step):
    model = build(Weighted, shape)
    guard = Guard(model, adam(model), **BF16)
    for index, batch in enumerate(batches(62)):
        if index == 34:
            EDITS[edit](model)
        step(guard, model, batch)
    assert actions(guard) == []
    model.hot.weight.data[0, 0] = math.nan
    step(guard, model, batch)
    assert actions(guard) == ["rollback"]
    assert (model.weight == 10).all()


@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_that_each_step_writes_goes_back_with_the_weights(through_data):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(2))

        def forward(self, batch):
            (self.seen.data if through_data else self.seen).add_(1)
            return super().forward(batch)

    model = build(Counting)
    guard = Guard(model, sgd(model), **BF16)
    for index, batch in enumerate(batches(15)):
        model.hot.weight.data *= math.nan if index == 14 else 1
        guard.step(model, batch)
    assert "before step 8" in only(guard, "rollback").message
    assert model.seen.tolist() == [8, 8]


@each_way
def test_a_mask_that_a_forward_caches_is_not_damage(step):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.empty(0), persistent=False)

        def forward(self, x):
            if len(self.mask) != len(x):
                self.mask = x.new_full((len(x), len(x)), -math.inf).triu(1)
            return (x @ x.T + self.mask).softmax(-1) @ x

    model, stock = (build(middle=Attention()) for _ in range(2))
    guard = Guard(model, sgd(model), **BF16)
    for batch in batches(10):
        step(guard, model, batch)
    assert actions(guard) == []
    assert_same(model, train_stock(stock, sgd(stock), batches(10), torch.bfloat16))


@each_way
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_spoilt_running_statistics_are_restored_alone_and_never_checkpointed(step, value):
    model, stock = build(batch_norm=True), build(batch_norm=True)
    guard = Guard(model, adam(model), checkpoint_dir="good", checkpoint_every=4, **BF16)
    for index, batch in enumerate(batches(12)):
        if index in (6, 11):
            model.stats.running_var[3] = value
        step(guard, model, batch)
    guard.close()
    assert actions(guard) == ["restore", "restore"]
    assert "stats.running_var is no longer finite" in guard.incidents[0].message
    train_stock(stock, adam(stock), batches(12), torch.bfloat16)
    assert all(map(torch.equal, model.parameters(), stock.parameters()))
    saved = {path.parts[1][7:]: torch.load(path) for path in Path("good").glob("*/*/state.pt")}
    assert saved.keys() == {"step-8", "step-12"}
    assert all(each["model"]["stats.running_var"].isfinite().all() for each in saved.values())


@each_way
@pytest.mark.parametrize("accepted", [False, True])
def test_accept_keeps_a_deliberate_reset(step, accepted):
    model = build()
    guard = Guard(model, torch.optim.Adam(model.parameters(), 1e-3), **BF16)
    for index, batch in enumerate(batches(60)):
        if index == 45:
            nn.init.normal_(model.head.weight, std=30)
            guard.accept() if accepted else None
        step(guard, model, batch)
    assert actions(guard) == ([] if accepted else ["rollback"])
    model.hot.weight.data[0, 0] = math.nan
    step(guard, model, batch)
    assert (model.head.weight.std() > 10) == accepted


def test_lr_find_draws_the_curve_that_stock_draws_and_the_fit_after_it_is_protected():
    class Tunable(Task):
        lr = 0.01

        def training_step(self, batch):
            return F.mse_loss(self.model(batch["x"]), batch["y"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)

    curves = []
    for precision in ("bf16-mixed", SafeMixedPrecision("bf16")):
        task = Tunable(build(nn.Linear, 4, 2), None)
        trainer = make_trainer(precision=precision)
        sweep = Tuner(trainer).lr_find(task, loader(batches(40)), max_lr=100, num_training=40)
        curves.append(sweep.results["loss"])
    assert curves[0] == curves[1]
    assert curves[0][-1] > 2 * min(curves[0][1:])
    assert actions(precision.guard) == []

    def spoil(batch, index):
        task.model.weight.data *= math.nan if index == 5 else 1

    task.on_train_batch_start = spoil
    trainer.fit(task.to(DEVICE), loader(batches(10)))
    assert actions(precision.guard) == ["rollback"]
