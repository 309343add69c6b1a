"""A rollback takes all that belongs with the weights, and is never left half done."""

import copy
import math
import signal

import lightning as L
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from precision_plugin import Guard, RecoveryError, protect
from precision_plugin.rollback import memory
from tests.helpers import entry_points, no_room
from tests.helpers.kit import (
    DEVICE,
    actions,
    adam,
    assert_same,
    batches,
    build,
    by_own_loop,
    train_stock,
)

EVERY_10 = {"dtype": "fp32", "snapshot_every": 10}
"""The one that is due at step 10 waits for the trial of that of step 8, and is taken at 12."""


def train(guard, model, data):
    for batch in data:
        guard.step(model, batch)


def test_rollback_goes_back_now_and_spends_no_budget():
    model = build()
    guard = Guard(model, adam(model), max_rollbacks=0, **EVERY_10)
    with pytest.raises(RecoveryError, match="none had been taken yet"):
        guard.rollback()
    train(guard, model, batches(25))
    with guard.autocast():
        guard.backward(model(batches(1)[0]))
    assert [guard.rollback(), guard.rollback()] == [12, 12]
    by_own_loop(guard, model, batches(13)[12])
    stock = build()
    assert_same(model, train_stock(stock, adam(stock), batches(13)))
    assert (actions(guard), guard.state_dict()["lr_factor"]) == (["rollback"] * 2, 1)


def add_a_group(model, optimizer):
    optimizer.add_param_group(
        {"params": list(model.embed.requires_grad_().parameters()), "lr": 0.03}
    )


def add_to_the_group(model, optimizer):
    optimizer.param_groups[0]["params"] += list(model.embed.requires_grad_().parameters())


@pytest.mark.parametrize("unfreeze", [add_a_group, add_to_the_group])
@pytest.mark.parametrize("steps_since", [0, 3])
def test_a_layer_that_was_unfrozen_since_goes_back(unfreeze, steps_since):
    model, stock = build(), build()
    model.embed.requires_grad_(False), stock.embed.requires_grad_(False)
    optimizer, reference = adam(model), adam(stock)
    guard = Guard(model, optimizer, **EVERY_10)
    train(guard, model, batches(23))
    unfreeze(model, optimizer)
    train(guard, model, batches(steps_since))
    model.head.bias.data.fill_(math.nan)
    train(guard, model, batches(1) * (2 if steps_since else 1))
    unfreeze(train_stock(stock, reference, batches(12)), reference)
    assert_same(model, train_stock(stock, reference, batches(1)))
    assert actions(guard) == ["rollback"]


def test_so_it_does_from_a_checkpoint():
    class Unfreeze(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 32:
                weights = list(module.model.first.requires_grad_().parameters())
                trainer.optimizers[0].add_param_group({"params": weights})
            if trainer.global_step == 35:
                module.model.last.bias.data.fill_(math.nan)

    model = build(no_room.Regression)
    frozen = copy.deepcopy(model.first.requires_grad_(False))
    saver = L.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=10)
    plugin = entry_points.SafeMixedPrecision("bf16")
    options = {"callbacks": [Unfreeze(), saver], "enable_checkpointing": True, "max_steps": 36}
    with no_room.free_memory(100):
        entry_points.make_trainer(precision=plugin, **options).fit(
            entry_points.Task(model, adam(model)), entry_points.loader(no_room.data())
        )
    assert "before step 30" in plugin.guard.incidents[0].message
    assert_same(model.first, frozen)


def test_snapshots_that_no_longer_fit_give_way(monkeypatch, caplog):
    model = build(middle=nn.Sequential(nn.Linear(16, 8192), nn.Linear(8192, 16)))
    model.middle.requires_grad_(False)
    guard = Guard(model, torch.optim.Adam(model.parameters()), **EVERY_10)
    train(guard, model, batches(5))
    monkeypatch.setattr(memory, "free_bytes", lambda: 13 * 2**20)
    model.middle.requires_grad_(True)
    train(guard, model, batches(1))
    assert "One snapshot is kept in place of two" in caplog.text
    assert guard.rollback() == 5


def test_an_object_that_was_registered_since_goes_back_to_how_it_came():
    model = build()
    guard = Guard(model, adam(model), **EVERY_10)
    train(guard, model, batches(23))
    guard.register(ema=(ema := AveragedModel(model)))
    came = copy.deepcopy(ema)
    model.head.bias.data.fill_(math.nan)
    ema.update_parameters(model)
    assert guard.rollback() == 12
    assert_same(ema, came)


class Shadow:
    """An EMA that is no module, and has nothing until its first update."""

    def __init__(self):
        self.weights, self.updates = [], 0

    def update(self, model):
        now = [weight.detach() for weight in model.parameters()]
        self.weights = [0.9 * a + 0.1 * b for a, b in zip(self.weights or now, now, strict=True)]
        self.updates += 1

    def state_dict(self):
        return {"weights": self.weights, "updates": self.updates}

    def load_state_dict(self, state):
        self.weights, self.updates = [x.to(DEVICE) for x in state["weights"]], state["updates"]


class Progress(Shadow):
    def update(self, model):
        self.weights, self.updates = [torch.rand(7, 3)], self.updates + 1


@pytest.mark.parametrize("free", [100, 2**30], ids=["from a file", "from a snapshot"])
def test_an_ema_that_accelerate_checkpoints_goes_back_and_its_progress_does_not(free):
    accelerator, model, ema, progress = (
        entry_points.make_accelerator(),
        build(),
        Shadow(),
        Progress(),
    )
    guard = protect(accelerator, **EVERY_10)
    model, optimizer = accelerator.prepare(model, adam(model))
    accelerator.register_for_checkpointing(progress, ema)
    with no_room.free_memory(free):
        for step, batch in enumerate(batches(25), start=1):
            accelerator.backward(model(batch))
            optimizer.step(), optimizer.zero_grad(), ema.update(model), progress.update(model)
            if step == 12:
                accelerator.save_state("state")
                then = copy.deepcopy(ema.weights)
        assert (guard.rollback(), ema.updates, progress.updates) == (12, 12, 25)
    torch.testing.assert_close(ema.weights, then, atol=0, rtol=0)


@pytest.mark.parametrize("free", [100, 2**30], ids=["from a file", "from a snapshot"])
def test_so_does_one_that_is_a_callback_of_lightnings(free):
    class Ema(Shadow, L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.optimizers[0].state[module.model.last.bias]["step"] > self.updates:
                self.update(module)

    with no_room.free_memory(free):
        no_room.lightning(
            build(no_room.Regression), no_room.Watched(math.nan), callbacks=[ema := Ema()]
        )
    assert ema.updates < 56
    assert all(weight.isfinite().all() for weight in ema.weights)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_waits_for_the_end_of_a_rollback(number):
    class Signals(Shadow):
        def load_state_dict(self, state):
            signal.raise_signal(number)

    def handler(*_):
        assert (actions(guard), last.updates) == (["rollback"], 0)
        raise KeyboardInterrupt

    model, last = build(), Shadow()
    guard = Guard(model, adam(model), **EVERY_10)
    guard.register(first=Signals(), last=last)
    train(guard, model, batches(3))
    last.updates, before = 3, signal.signal(number, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            guard.rollback()
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


def test_rollback_in_a_loop_that_is_unchanged():
    model, stock = build(), build()
    guard = protect(model, optimizer := adam(model), snapshot_every=10)
    train_stock(model, optimizer, batches(25), torch.bfloat16)
    assert guard.rollback() == 12
    train_stock(model, optimizer, batches(13)[12:], torch.bfloat16)
    guard.close()
    assert_same(model, train_stock(stock, adam(stock), batches(13), torch.bfloat16))
