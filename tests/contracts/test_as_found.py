"""A framework that has no mixed precision stays so, and still skips and rolls back."""

import copy
import logging

import lightning as L
import pytest
import torch
from torch import nn

from precision_plugin import Guard, SafeMixedPrecision, protect
from precision_plugin.integrations.lightning.plugin import protect_as_built
from tests.helpers.entry_points import (
    Task,
    loader,
    make_accelerator,
    make_hf_trainer,
    make_trainer,
)
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    Net,
    Predictor,
    actions,
    adam,
    assert_same,
    batches,
    blowing_up,
    build,
    output_dtypes,
)


@pytest.fixture(autouse=True)
def _hardware_has_bf16(monkeypatch):
    """So that a probe would choose it. The arithmetic is real."""
    if not hasattr(torch.cpu, "get_capabilities"):
        pytest.skip("this torch does not describe the CPU")
    features = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)


def accelerate(model, optimizer, data, protected, **settings):
    accelerator = make_accelerator(mixed_precision="no")
    guard = protect(accelerator, **settings) if protected else None
    model, optimizer = accelerator.prepare(model, optimizer)
    for batch in data:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    assert settings or accelerator.mixed_precision == "no"
    return guard


def hf_trainer(model, optimizer, data, protected):
    trainer = make_hf_trainer(model, optimizer, data)
    guard = protect(trainer) if protected else None
    trainer.train()
    return guard


def lightning(model, optimizer, data, protected, precision="32-true"):
    """`python -m precision_plugin` makes the same call."""
    trainer = make_trainer(precision=precision)
    if protected:
        protect_as_built(trainer, precision)
    trainer.fit(task := Task(model, optimizer), loader(data))
    task.to(DEVICE)
    assert trainer.precision == precision
    return trainer.precision_plugin.guard if protected else None


def fabric(model, optimizer, data, protected, precision="32-true"):
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=precision)
    if protected:
        protect_as_built(fabric, precision)
    model, optimizer = fabric.setup(model, optimizer)
    for batch in data:
        fabric.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    return fabric.strategy.precision.guard if protected else None


each_framework = pytest.mark.parametrize("train", [accelerate, hf_trainer, lightning, fabric])


def both(train, make_model, data, **options):
    model, stock = make_model(), make_model()
    train(stock, adam(stock), data, False, **options)
    return model, stock, train(model, adam(model), data, True, **options)


@each_framework
def test_fp32_is_stocks_and_says_once_how_to_get_half(train, caplog):
    caplog.set_level(logging.INFO, "precision_plugin")
    model, stock, guard = both(train, build, batches(5))
    assert_same(model, stock)
    assert (guard.dtype, actions(guard)) == (torch.float32, [])
    assert [r.levelname for r in caplog.records if 'dtype="probe"' in r.message] == ["WARNING"]


@pytest.mark.parametrize("train", [lightning, fabric])
def test_fp64_is_stocks(train, caplog):
    def make_model():
        return build(middle=Apply(lambda x: x @ torch.eye(16, device=x.device)))

    model, stock, guard = both(train, make_model, batches(5), precision="64-true")
    assert_same(model, stock)
    assert (model.head.weight.dtype, actions(guard)) == (torch.float64, [])
    assert "probe" not in caplog.text
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("train", "options"),
    [(each, {}) for each in (accelerate, hf_trainer, lightning, fabric)]
    + [(each, {"precision": "64-true"}) for each in (lightning, fabric)],
)
def test_it_still_skips_and_rolls_back(train, options):
    model = build()
    optimizer = blowing_up(adam(model), after=20, factor=torch.nan)
    guard = train(model, optimizer, batches(25, bad=[3]), True, **options)
    assert actions(guard) == ["skip", "rollback"]
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_the_probe_is_there_for_the_asking():
    model = build()
    assert accelerate(model, adam(model), batches(1), True, dtype="probe").dtype == torch.bfloat16
    assert Guard(model, adam(model)).dtype == torch.bfloat16
    trainer = make_trainer(precision=SafeMixedPrecision())
    trainer.fit(Task(model := build(), adam(model)), loader(batches(1)))
    assert trainer.precision == "bf16-mixed"


class OnHalfBase(Net):
    """An fp32 head on a frozen half base, with the casts that PEFT would make."""

    def __init__(self, dtype, gain=1.0):
        super().__init__(gain)
        for layer in (self.embed, self.hot):
            layer.requires_grad_(False).to(dtype)
        self.register_buffer("offset", torch.ones(4, dtype=dtype))
        self.dtype, self.middle = dtype, Apply(torch.Tensor.float)

    def predict(self, x):
        return super().predict(x.to(self.dtype) + self.offset)


@each_framework
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_frozen_half_weights_compute_as_they_do_in_stock(train, dtype, caplog):
    caplog.set_level(logging.INFO, "precision_plugin")
    model, stock, guard = both(train, lambda: build(OnHalfBase, dtype), batches(5))
    assert_same(model, stock)
    assert guard.dtype == dtype
    assert "probe" not in caplog.text


@each_framework
def test_frozen_half_weights_are_healed(train):
    model = build(OnHalfBase, torch.float16, LOUD)
    guard = train(model, adam(model), batches(3), True)
    assert [name.removeprefix("model.") for name in guard.promoted] == ["hot"]
    assert "skip" not in actions(guard)


@each_framework
def test_masters_go_on_computing_in_the_dtype_that_was_loaded(train):
    model = build().half()
    seen = output_dtypes(model)
    data = [{key: value.half() for key, value in batch.items()} for batch in batches(2)]
    guard = train(model, adam(model), data, True)
    assert (guard.dtype, seen["hot"]) == (torch.float16, torch.float16)
    assert model.hot.weight.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_prepared_model_and_its_copy_return_what_stocks_does(dtype):
    protect(accelerator := make_accelerator())
    model = accelerator.prepare(build(Predictor).to(dtype))
    x = batches(1)[0]["x"].to(dtype)
    assert model(x).dtype == copy.deepcopy(model)(x).dtype == dtype


def test_the_users_own_autocast_is_kept():
    def train(protected):
        accelerator, model = make_accelerator(), build(dropout=0.1, middle=nn.GELU())
        if protected:
            protect(accelerator)
        model, optimizer = accelerator.prepare(model, adam(model))
        for batch in batches(5):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return model

    assert_same(train(True), train(False))
