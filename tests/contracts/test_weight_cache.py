"""Autocast's weight cache decides how the gradients of a weight that is used twice are summed."""

import weakref

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import AutocastKwargs
from torch import nn

from precision_plugin import Guard, SafeMixedPrecision, protect
from tests.helpers import entry_points
from tests.helpers.entry_points import (
    InOrder,
    ManualTask,
    Task,
    loader,
    make_accelerator,
    make_trainer,
    training_arguments,
)
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Checkpointed,
    Net,
    Sam,
    actions,
    assert_same,
    batches,
    blowing_up,
    build,
    sgd,
    train_stock,
)


class Unrolled(Net):
    def predict(self, x):
        state = self.embed(x)
        for _ in range(3):
            state = self.norm(state + self.hot(state))
        return self.head(state)


def twice(model, batch):
    return model(batch) + model({"x": batch["x"].flip(1), "y": batch["y"]})


def assert_as_stock(train):
    """`train` takes a model, and whether to protect it."""
    ours, stock = build(Unrolled), build(Unrolled)
    train(ours, True), train(stock, False)
    assert_same(ours, stock)


@pytest.mark.parametrize("train", [entry_points.closure, entry_points.own_loop])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_guard_has_it_as_torch_does(train, dtype):
    ours, stock = build(Unrolled), build(Unrolled)
    train(ours, sgd(ours), batches(4), dtype=dtype, init_scale=256)
    assert_same(ours, train_stock(stock, sgd(stock), batches(4), dtype))


@pytest.mark.parametrize("task", [Task, ManualTask])
def test_lightning_has_it_as_stock_does(task):
    def train(model, protected):
        precision = SafeMixedPrecision(dtype="bf16") if protected else "bf16-mixed"
        make_trainer(precision=precision).fit(task(model, sgd(model)), loader(batches(4)))

    assert_as_stock(train)


def test_fabric_has_it_as_stock_does():
    def train(model, protected):
        precision = SafeMixedPrecision(dtype="bf16") if protected else "bf16-mixed"
        fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=precision)
        model, optimizer = fabric.setup(model, sgd(model))
        for batch in batches(4):
            exact = {key: each.bfloat16().float() for key, each in batch.items()}
            fabric.backward(twice(model, exact))
            optimizer.step()
            optimizer.zero_grad()

    assert_as_stock(train)


@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize("options", [{}, {"cache_enabled": False}, {"enabled": False}])
def test_accelerate_has_it_as_stock_does(options, in_context):
    def train(model, protected):
        handlers = [AutocastKwargs(**options)]
        accelerator = make_accelerator(mixed_precision="bf16", kwargs_handlers=handlers)
        if protected:
            protect(accelerator)
        model, optimizer = accelerator.prepare(model, sgd(model))
        for batch in batches(4):
            with accelerator.autocast() if in_context else torch.enable_grad():
                loss = twice(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

    assert_as_stock(train)


def test_in_a_trainers_loss_it_ends_with_each_model_call():
    class Siamese(InOrder):
        def compute_loss(self, model, inputs, **_):
            return twice(model, inputs["batch"])

    def train(model, protected):
        arguments = training_arguments(bf16=True, optim="sgd", learning_rate=0.05)
        trainer = Siamese(model, arguments, train_dataset=batches(4))
        if protected:
            protect(trainer)
        trainer.train()

    assert_as_stock(train)


def inside_one_autocast(model, optimizer, count, **settings):
    guard = Guard(model, optimizer, **{"dtype": "bf16"} | settings)
    with guard.autocast():
        for batch in batches(count):
            guard.backward(model(batch))
            guard.step()
    return guard


@pytest.mark.parametrize(
    ("gain", "blows_up", "expected"),
    [(1, False, []), (LOUD, False, ["promote"]), (1, True, ["rollback"])],
)
def test_no_stale_cast_outlives_a_change_of_the_weights(gain, blows_up, expected):
    def optimizer(model):
        return blowing_up(sgd(model), 3, torch.nan) if blows_up else sgd(model)

    ours, reference = build(gain=gain), build(gain=gain)
    settings = {"dtype": "fp16", "init_scale": 256}
    guard = inside_one_autocast(ours, optimizer(ours), 8, **settings)
    entry_points.own_loop(reference, optimizer(reference), batches(8), **settings)
    assert actions(guard) == expected
    assert_same(ours, reference)


def test_an_optimizer_that_evaluates_twice_sees_the_weights_that_it_has_moved():
    def train(model, in_context):
        accelerator = make_accelerator(mixed_precision="bf16")
        protect(accelerator)
        model, optimizer = accelerator.prepare(model, Sam.of(model))

        def closure():
            optimizer.zero_grad()
            accelerator.backward(loss := model(batches(1)[0]))
            return loss

        with accelerator.autocast() if in_context else torch.enable_grad():
            optimizer.step(closure)

    assert_as_stock(train)


def test_a_backward_does_not_keep_the_casts_of_what_it_has_recomputed():
    casts, alive = [], []

    class Layer(nn.Linear):
        def forward(self, x):
            alive.append(sum(cast() is not None for cast in casts))
            output = F.linear(x, self.weight)
            if output.grad_fn is not None:
                casts.append(weakref.ref(output.grad_fn._saved_mat2.untyped_storage()))
            return output

    layers = [Checkpointed(Layer(16, 16), reentrant=True) for _ in range(3)]
    model = build(middle=nn.Sequential(*layers))
    entry_points.own_loop(model, sgd(model), batches(1), dtype="bf16", audit=False)
    assert (len(casts), max(alive)) == (3, 0)
