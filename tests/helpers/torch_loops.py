"""Loops with `torch.autocast` and `GradScaler`, as people write them. None knows of a guard."""

import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import protect
from tests.helpers.kit import DEVICE, Predictor, adam, assert_same, batches, build

FP16, BF16 = torch.float16, torch.bfloat16


def autocast(dtype=FP16):
    return torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32)


def make_scaler(dtype=FP16, **options):
    return torch.amp.GradScaler(DEVICE, enabled=dtype == FP16, **{"growth_interval": 5} | options)


def recipe(model, optimizer, data, dtype=FP16, criterion=F.mse_loss, scaler=None):
    """Return what the user can see of each step."""
    scaler, seen = scaler or make_scaler(dtype), []
    for batch in data:
        optimizer.zero_grad()
        with autocast(dtype):
            loss = criterion(model(batch["x"]), batch["y"])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        seen.append([loss.item(), norm.item(), scaler.get_scale()])
    return seen


def assert_as_stock(loop, make=lambda: build(Predictor, 1, 0.1, True), make_optimizer=adam):
    """Run `loop(model, optimizer, data)` without the line and with it. Return the closed guard."""
    stock = make()
    expected = loop(stock, make_optimizer(stock), batches(24))
    model = make()
    guard = protect(model, optimizer := make_optimizer(model))
    seen = loop(model, optimizer, batches(24))
    guard.close()
    torch.testing.assert_close(seen, expected, atol=0, rtol=0, equal_nan=True)
    assert_same(model, stock)
    assert {each.action for each in guard.incidents} <= {"rescale"}
    return guard


class Gan(nn.ModuleDict):
    """`gain` is that of the generator's or the critic's `hot` layer."""

    def __init__(self, generator_gain=1.0, critic_gain=1.0):
        critic = Predictor(critic_gain)
        critic.embed = nn.Linear(2, 16)
        super().__init__({"generator": Predictor(generator_gain), "critic": critic})

    def optimizers(self):
        return [adam(self.critic), adam(self.generator)]

    def fit(self, optimizers, data, scalers):
        """The scalers may be one and the same."""
        seen = []
        for batch in data:
            with autocast():
                fake = self.generator(batch["x"])
                critic_loss = F.softplus(-self.critic(batch["y"])).mean()
                critic_loss = critic_loss + F.softplus(self.critic(fake.detach())).mean()
            optimizers[0].zero_grad()
            scalers[0].scale(critic_loss).backward()
            scalers[0].step(optimizers[0])
            with autocast():
                generator_loss = F.softplus(-self.critic(fake)).mean()
            optimizers[1].zero_grad()
            scalers[1].scale(generator_loss).backward()
            scalers[1].step(optimizers[1])
            for scaler in dict.fromkeys(scalers):
                scaler.update()
            seen.append([critic_loss.item(), generator_loss.item()])
            seen[-1] += [scaler.get_scale() for scaler in scalers]
        return seen
