"""One policy behind every entry point: blow-ups, saving, and closing the guard."""

import itertools
import math
from pathlib import Path

import lightning as L
import pytest
import torch

from precision_plugin import Guard, SafeMixedPrecision, SettingsError, is_replaying, protect
from tests.helpers import entry_points
from tests.helpers.entry_points import (
    ManualTask,
    Task,
    fp16,
    loader,
    make_accelerator,
    make_hf_trainer,
    make_trainer,
)
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Predictor,
    actions,
    adam,
    assert_same,
    attachments,
    batches,
    blowing_up,
    build,
    run_python,
    sgd,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("train", entry_points.ALL)
def test_a_finite_blow_up_in_fp16_is_one_rollback(train, accumulate):
    model = build()
    optimizer = blowing_up(adam(model), after=14)
    guard = train(model, optimizer, batches(20 * accumulate), accumulate, **FP16)
    assert (actions(guard), guard.promoted) == (["rollback"], [])
    assert model(batches(1)[0]) < build()(batches(1)[0])


def test_so_it_is_with_the_loss_outside_the_model():
    model = build()
    guard = Guard(model, blowing_up(adam(model), after=14), **FP16)
    for batch in batches(20):
        with guard.autocast():
            loss = (model.predict(batch["x"]).float() - batch["y"]).square().mean()
        guard.backward(loss)
        guard.step()
    assert (actions(guard), guard.promoted) == (["rollback"], [])


def saved_by_guard(model, optimizer, data):
    for train in (entry_points.closure, entry_points.own_loop):
        folder = Path(train.__name__)
        train(model, optimizer, data * 2, checkpoint_dir=folder, checkpoint_every=4, **FP16).close()
        yield from (torch.load(path)["model"] for path in folder.rglob("state.pt"))


def saved_by_lightning(model, optimizer, data, task=Task):
    every_step = L.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=1, save_top_k=-1)
    trainer = make_trainer(precision=fp16(), callbacks=every_step, enable_checkpointing=True)
    trainer.fit(task(model, optimizer), loader(data))
    return [torch.load(path)["state_dict"] for path in Path().glob("*.ckpt")]


def saved_by_manual_lightning(model, optimizer, data):
    return saved_by_lightning(model, optimizer, data, ManualTask)


def saved_by_fabric(model, optimizer, data):
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=fp16())
    model, optimizer = fabric.setup(model, optimizer)
    for batch in data:
        fabric.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
        fabric.save("saved.ckpt", {"model": model})
        yield torch.load("saved.ckpt")["model"]


def saved_by_accelerate(model, optimizer, data):
    protect(accelerator := make_accelerator(), **FP16)
    model, optimizer = accelerator.prepare(model, optimizer)
    for batch in data:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
        accelerator.save_state("saved", safe_serialization=False)
        yield torch.load("saved/pytorch_model.bin")


def saved_by_hf_trainer(model, optimizer, data):
    from safetensors.torch import load_file

    trainer = make_hf_trainer(model, optimizer, data, save_strategy="steps", save_steps=1)
    protect(trainer, **FP16)
    trainer.train()
    return [load_file(path) for path in Path("out").rglob("*.safetensors")]


FRAMEWORK_SAVES = [saved_by_lightning, saved_by_fabric, saved_by_accelerate, saved_by_hf_trainer]


@pytest.mark.parametrize(
    ("save", "factor"),
    [
        *itertools.product([saved_by_guard, saved_by_manual_lightning], [math.nan]),
        *itertools.product(FRAMEWORK_SAVES, [math.nan, 1e4]),
    ],
)
def test_damaged_weights_are_never_saved(save, factor):
    model = build()
    saved = list(save(model, blowing_up(adam(model), after=12, factor=factor), batches(14)))
    assert saved
    assert all(weight.abs().max() < 10 for each in saved for weight in each.values())


@pytest.mark.parametrize("train", entry_points.ALL)
def test_a_closed_model_trains_as_stock_and_can_be_protected_again(train):
    model, stock = build(gain=LOUD), build()
    train(model, sgd(model), batches(2), **FP16).close()
    assert not {"forward", "compile", "_compiled_call_impl"} & vars(model).keys()
    assert attachments(model) == []
    model.zero_grad()
    stock.load_state_dict(model.state_dict())
    assert_same(*(train_stock(each, sgd(each), batches(2)) for each in (model, stock)))
    vars(model).pop("_is_accelerate_prepared", None)  # stock Accelerate's own mark
    assert entry_points.promoted(train(model, sgd(model), batches(2), **FP16)) == ["hot"]


def accelerate_loop(model, optimizer, accelerator):
    def train(data):
        for batch in data:
            accelerator.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()

    return train


def test_a_closed_accelerator_is_stock_and_can_be_protected_again():
    model, stock = build(), build()
    accelerator = make_accelerator(mixed_precision="bf16")
    cls, guard = type(accelerator), protect(accelerator)
    train = accelerate_loop(*accelerator.prepare(model, sgd(model)), accelerator)
    train(batches(2))
    guard.close()
    train(batches(2))
    assert type(accelerator) is cls
    assert_same(model, train_stock(stock, sgd(stock), batches(2) * 2, torch.bfloat16))
    again = protect(accelerator)
    train(batches(2, bad=[0]))
    assert (actions(guard), actions(again)) == ([], ["skip"])
    assert_same(model, train_stock(stock, sgd(stock), batches(2)[1:], torch.bfloat16))


def test_a_closed_hf_trainer_is_stock_and_can_be_protected_again():
    model, stock = build(), build()
    trainer = make_hf_trainer(model, sgd(model), batches(2), bf16=True)
    callbacks = list(trainer.callback_handler.callbacks)
    for _ in range(2):
        guard = protect(trainer)
        trainer.train()
        assert guard.state_dict()["step"] == 2
        guard.close()
        trainer.train()
        assert trainer.callback_handler.callbacks == callbacks
    assert_same(model, train_stock(stock, sgd(stock), batches(2) * 4, torch.bfloat16))


def test_a_lightning_trainer_whose_guard_was_closed_starts_a_new_one():
    model, plugin = build(gain=LOUD), fp16()
    trainer, task = make_trainer(precision=plugin), Task(model, sgd(model))
    trainer.fit(task, loader(batches(2)))
    (first := plugin.guard).close()
    trainer.fit_loop.max_epochs = 2
    trainer.fit(task, loader(batches(2)))
    assert plugin.guard is not first
    assert actions(plugin.guard) == actions(first) == ["promote"]


def test_a_closed_fabric_is_stock():
    model, stock, plugin = build(), build(), SafeMixedPrecision("fp32")
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=plugin)
    train = accelerate_loop(*fabric.setup(model, sgd(model)), fabric)
    train(batches(2))
    plugin.guard.close()
    train(batches(2))
    assert_same(model, train_stock(stock, sgd(stock), batches(2) * 2))


def test_a_protect_that_raises_leaves_nothing_behind():
    model = build(middle=torch.nn.DataParallel(torch.nn.Identity()))
    model.middle.device_ids = [0, 1]
    trainer = make_hf_trainer(model, sgd(model), batches(2))
    before = [set(vars(each)) for each in (trainer, trainer.accelerator, model)]
    with pytest.raises(SettingsError, match="DataParallel"):
        protect(trainer, **FP16)
    assert [set(vars(each)) for each in (trainer, trainer.accelerator, model)] == before
    model.middle = torch.nn.Identity()
    guard = protect(trainer, **FP16)
    trainer.train()
    assert guard.state_dict()["step"] == 2


def test_torch_is_patched_only_while_a_loop_of_the_users_needs_it():
    script = """
from torch._dynamo import OptimizedModule
from precision_plugin import Guard
from tests.helpers.kit import batches, build, sgd
patched = lambda: print("_compiled_call_impl" in vars(OptimizedModule))
guards = [Guard(m := build(), sgd(m), dtype="bf16") for _ in range(2)]
guards[1].step(m, batches(1)[0])
patched()
for guard in guards:
    with guard.autocast():
        pass
for guard in guards:
    guard.close()
    patched()
"""
    assert run_python("-c", script).stdout.split() == ["False", "True", "False"]


def test_fabric_takes_the_fp64_inputs_that_stock_takes():
    def output(precision):
        fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=precision)
        return fabric.setup(build(Predictor))(batches(1)[0]["x"].double())

    assert output(SafeMixedPrecision("bf16")).equal(output("bf16-mixed"))


def test_a_manual_step_that_is_run_again_is_a_first_run_from_where_it_failed():
    class Counting(ManualTask):
        def training_step(self, batch, index):
            super().training_step(batch, index)
            reached.extend([] if is_replaying() else [index])

    reached, model, plugin = [], build(gain=LOUD), fp16()
    make_trainer(precision=plugin).fit(Counting(model, sgd(model)), loader(batches(3)))
    assert (actions(plugin.guard), reached) == (["promote"], [0, 1, 2])


def test_an_evaluation_whose_loss_is_nan_in_fp32_too_keeps_what_it_wrote():
    class Unlabelled(Predictor):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return self.predict(x)[:0].mean()

    guard = Guard(model := build(Unlabelled), sgd(model), **FP16)
    with torch.no_grad(), guard.autocast():
        assert model(batches(1)[0]["x"]).isnan()
    assert model.calls == 1
