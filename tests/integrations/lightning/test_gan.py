"""Two optimizers, under manual optimisation and under Fabric."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.entry_points import fp16, loader, make_trainer
from tests.helpers.kit import DEVICE, LOUD, Predictor, actions, assert_same, batches, build, sgd


class Gan(L.LightningModule):
    def __init__(self, generator_gain=1.0, critic_gain=1.0, second_loss_gain=1.0):
        super().__init__()
        self.automatic_optimization = False
        self.generator = Predictor(generator_gain)
        self.critic = nn.Sequential(nn.Linear(2, 4), Predictor(critic_gain))
        self.second_loss_gain = second_loss_gain

    def critic_loss(self, batch):
        fake = self.generator(batch["x"]).detach()
        return (F.softplus(self.critic(fake)) + F.softplus(-self.critic(batch["y"]))).mean()

    def generator_loss(self, batch):
        return F.softplus(-self.critic(self.generator(batch["x"]))).float().mean()

    def training_step(self, batch):
        losses = self.critic_loss, lambda b: self.generator_loss(b) * self.second_loss_gain
        for optimizer, scheduler, loss_fn in zip(
            self.optimizers(), self.lr_schedulers(), losses, strict=True
        ):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss_fn(batch))
            optimizer.step()
            scheduler.step()
            self.untoggle_optimizer(optimizer)
        self.log("count", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)

    def configure_optimizers(self):
        optimizers = [sgd(self.critic), sgd(self.generator, 0.05 / self.second_loss_gain)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in optimizers]


def fit(gan, precision, data, **options):
    trainer = make_trainer(precision=precision, **options)
    trainer.fit(gan, loader(data))
    return trainer


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, []),
        ({"generator_gain": LOUD}, ["promote"]),
        ({"critic_gain": LOUD}, ["promote"]),
    ],
)
def test_manual_optimisation_trains_as_fp32_does(fault, expected):
    reference, gan, plugin = build(Gan, **fault), build(Gan, **fault), fp16()
    fit(reference, "32-true", batches(3))
    trainer = fit(gan, plugin, batches(3))
    assert actions(plugin.guard) == expected
    assert_same(gan, reference, tolerance=2e-3)
    assert (trainer.global_step, trainer.callback_metrics["count"]) == (6, 3)
    assert [scheduler.last_epoch for scheduler in gan.lr_schedulers()] == [3, 3]


def test_an_overflow_costs_only_its_own_optimizers_step_as_in_stock():
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256)
    stock, gan = build(Gan, second_loss_gain=2.0**14), build(Gan, second_loss_gain=2.0**14)
    fit(
        stock,
        None,
        batches(5),
        plugins=L.pytorch.plugins.MixedPrecision("16-mixed", DEVICE, scaler),
    )
    trainer = fit(gan, plugin := fp16(), batches(5))
    assert actions(plugin.guard) == ["rescale"] * 2
    assert plugin.guard.loss_scale == scaler.get_scale()
    assert_same(gan, stock)
    assert (trainer.global_step, trainer.callback_metrics["count"]) == (10, 5)


def test_a_skip_advances_nothing_and_leaves_nothing_frozen():
    clean, gan = build(Gan), build(Gan)
    fit(clean, fp16(), batches(3)[::2])
    fit(gan, fp16(), batches(3, bad=[1]))
    assert_same(gan, clean)
    assert all(p.requires_grad for p in gan.parameters())


def train_with_fabric(gan, precision):
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=precision)
    parts = nn.ModuleDict({"critic": gan.critic, "generator": gan.generator})
    gan.critic, first = fabric.setup(gan.critic, sgd(gan.critic))
    gan.generator, second = fabric.setup(gan.generator, sgd(gan.generator))
    for batch in batches(3):
        for optimizer, loss_fn in [(first, gan.critic_loss), (second, gan.generator_loss)]:
            optimizer.zero_grad()
            fabric.backward(loss_fn(batch))
            optimizer.step()
    return parts


def test_fabric_trains_as_fp32_does():
    reference = train_with_fabric(build(Gan, LOUD, LOUD), "32-true")
    trained = train_with_fabric(build(Gan, LOUD, LOUD), plugin := fp16())
    assert plugin.guard.promoted == ["model_2.hot", "1.hot"]
    assert_same(trained, reference, tolerance=2e-3)
