"""A model with nothing promoted is pickled and copied as it would be with no guard."""

import copy
import io
import pickle

import lightning as L
import pytest
import torch
from accelerate import cpu_offload
from torch import nn

from precision_plugin import Guard, SafeMixedPrecision, protect
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import DEVICE, LOUD, Predictor, batches, build, by_closure, by_own_loop, sgd

X = batches(1)[0]["x"]


class Recurrent(nn.Module):
    """An RNN and a `LightningModule` have a `__getstate__` of their own."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(16, 16)

    def forward(self, x):
        return self.rnn(x)[0]


class LightningPredictor(Predictor, L.LightningModule):
    __getstate__ = L.LightningModule.__getstate__


def attributes(model):
    empty_slot = {"_compiled_call_impl"}
    return [vars(module).keys() - empty_slot for module in model.modules()]


def copies_of(model):
    """Check that no name of ours is saved, and return a loaded copy and a deep one."""
    torch.save(model, stored := io.BytesIO())
    deep = copy.deepcopy(model)
    for saved in (stored.getvalue(), pickle.dumps(model), pickle.dumps(deep)):
        assert b"precision_plugin" not in saved
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False), deep


@pytest.mark.parametrize("cls", [Predictor, LightningPredictor])
@pytest.mark.parametrize(
    ("weights", "dtype"), [(torch.half, "auto"), (torch.float, "fp16"), (torch.float, "fp32")]
)
def test_a_served_model_is_copied_as_stock(cls, weights, dtype):
    stock, model = (build(cls, middle=nn.Identity()).to(weights).eval() for _ in "ab")
    stock.middle = build(Recurrent).to(weights)
    model.middle, x = copy.deepcopy(stock.middle), X.to(weights)
    guard = protect(model, dtype=dtype)
    model(x)
    for each in (*copies_of(model), copy.copy(copy.deepcopy(model))):
        assert attributes(each) == attributes(stock)
        assert torch.equal(each(x), stock(x))
    assert guard.promoted == []
    guard.close()
    assert attributes(model) == attributes(stock)


def test_only_the_promoted_model_of_several_takes_anything_along():
    quiet, loud = build(nn.Linear, 4, 4).half(), build(Predictor, gain=LOUD).half().eval()
    protect({"quiet": quiet, "loud": loud})
    quiet(X.half())
    expected = loud(X.half())
    copies_of(quiet)
    assert expected.isfinite().all()
    assert torch.equal(copy.deepcopy(copy.deepcopy(loud))(X.half()), expected)


def test_a_copy_keeps_the_hooks_that_came_after_the_guard():
    model = build(Predictor).half().eval()
    protect(model)
    cpu_offload(model, torch.device(DEVICE))
    twin = copy.deepcopy(model)
    assert twin._old_forward.__self__ is twin


@pytest.mark.parametrize("step", [by_closure, by_own_loop])
@pytest.mark.parametrize("weights", [torch.float, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_trained_model_is_copied_as_stock_within_a_step_too(step, weights, dtype):
    model = build(middle=Recurrent()).to(weights)
    guard, expected = Guard(model, sgd(model), dtype=dtype), attributes(build(middle=Recurrent()))

    def loss_fn(batch):
        made.extend(copies_of(model))
        return model(batch)

    made = []
    for batch in batches(3):
        assert step(guard, loss_fn, batch).applied
    made += copies_of(model)
    assert [attributes(each) for each in made] == [expected] * len(made)
    assert not any(m._forward_hooks or m._forward_pre_hooks for e in made for m in e.modules())


class Saving(L.Callback):
    def __init__(self):
        self.made = []

    def on_train_batch_end(self, trainer, task, *_):
        self.made += copies_of(task)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_lightning_module_is_copied_as_stock_during_fit(dtype):
    model, saving = build(), Saving()
    task = Task(model, sgd(model))
    plugin = SafeMixedPrecision(dtype, init_scale=16)
    make_trainer(precision=plugin, callbacks=[saving]).fit(task, loader(batches(2)))
    assert len(saving.made) == 4
    assert not any(each._load_state_dict_pre_hooks for each in (task, *saving.made))
    copies_of(task)
    plugin.guard.close()
    assert "__getstate__" not in vars(task)
