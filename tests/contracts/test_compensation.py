"""Compensated bf16 weights through every entry point, with rollback and each kind of checkpoint."""

import lightning as L
import pytest
import torch

from precision_plugin import Guard, SafeMixedPrecision, protect
from tests.helpers import entry_points
from tests.helpers.compensated import COMPENSATED, adamw, assert_identical, everything, precise
from tests.helpers.entry_points import Task, loader, make_accelerator, make_hf_trainer, make_trainer
from tests.helpers.kit import DEVICE, actions, batches, build


def start(make_optimizer=adamw):
    model = build().bfloat16()
    return model, make_optimizer(model)


def nadam(model):
    """It has fp32 state, which a stock `load_state_dict` would round."""
    return torch.optim.NAdam(model.parameters(), 2e-5)


@pytest.mark.parametrize("train", entry_points.ALL)
def test_the_weights_stay_bf16_and_learn_as_masters_do(train):
    def movement(**settings):
        model, optimizer = start()
        guard = train(model, optimizer, batches(24), 2, 1.0, **COMPENSATED | settings)
        moved = precise(model.hot.weight, optimizer) - start()[0].hot.weight.detach().cpu()
        return moved, {p.dtype for p in model.state_dict().values()}, actions(guard)

    (moved, *rest), expected = movement(), movement(master_weights=True)[0]
    assert rest == [{torch.bfloat16}, []]
    assert (moved - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("steps", [1, 12])
def test_a_rollback_is_exact(steps):
    model, optimizer = start(nadam)
    guard, history = Guard(model, optimizer, snapshot_every=4, **COMPENSATED), []
    for batch in batches(steps):
        guard.step(model, batch)
        history.append(everything(model, optimizer))
    back_to = guard._run.rollback.snapshots.good.step
    model.hot.weight.data[0] = torch.nan
    assert not guard._run.check_state()
    guard.step(model, batches(steps)[back_to])
    assert_identical(everything(model, optimizer), history[back_to])


def by_guard(model, optimizer, resume, **settings):
    guard = Guard(model, optimizer, checkpoint_dir="good", checkpoint_every=4, **settings)
    first = guard.resume() if resume else 0
    assert first == (4 if resume else 0)
    for batch in batches(8)[first:7]:
        guard.step(model, batch)
    guard._run.finish()


def by_lightning(model, optimizer, resume, **settings):
    precision = SafeMixedPrecision(**settings) if settings else "bf16-mixed"
    saver = L.pytorch.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer = make_trainer(
        precision=precision, max_epochs=2, callbacks=saver, enable_checkpointing=True
    )
    trainer.fit(
        Task(model, optimizer), loader(batches(4)), ckpt_path="epoch=0.ckpt" * resume or None
    )


def by_fabric(model, optimizer, resume, **settings):
    precision = SafeMixedPrecision(**settings) if settings else "bf16-mixed"
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=precision)
    model, optimizer = fabric.setup(model, optimizer)
    for index, batch in list(enumerate(batches(8)))[4 * resume :]:
        if index == 4:
            (fabric.load if resume else fabric.save)("saved", {"m": model, "o": optimizer})
        fabric.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


def by_accelerate(model, optimizer, resume, **settings):
    accelerator = make_accelerator(mixed_precision="bf16")
    if settings:
        protect(accelerator, **settings)
    optimizer, model = accelerator.prepare(optimizer, model)
    for index, batch in list(enumerate(batches(8)))[4 * resume :]:
        if index == 4:
            (accelerator.load_state if resume else accelerator.save_state)("saved")
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


def by_hf_trainer(model, optimizer, resume, **settings):
    options = {"save_strategy": "steps", "save_steps": 4, "bf16": True}
    trainer = make_hf_trainer(model, optimizer, batches(8), **options)
    if settings:
        protect(trainer, **settings)
    trainer.train("out/checkpoint-4" if resume else None)


FRAMEWORKS = [by_lightning, by_fabric, by_accelerate, by_hf_trainer]


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("train", [by_guard, *FRAMEWORKS])
def test_a_resumed_run_is_the_run_that_never_stopped(train):
    unbroken, resumed = start(nadam), start(nadam)
    train(*unbroken, resume=False, **COMPENSATED)
    train(*resumed, resume=True, **COMPENSATED)
    assert_identical(everything(*resumed), everything(*unbroken))


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("order", [(COMPENSATED, {}), ({}, COMPENSATED)], ids=["to", "from"])
@pytest.mark.parametrize("train", FRAMEWORKS)
def test_checkpoints_pass_to_and_from_stock(train, order):
    train(*start(), resume=False, **order[0])
    model, optimizer = start()
    train(model, optimizer, resume=True, **order[1])
    assert optimizer.state[model.hot.weight]["step"] == 8
