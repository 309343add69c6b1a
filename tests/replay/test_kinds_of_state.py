"""A replay copes with any batch object, and with whatever a model holds."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from precision_plugin import Guard, is_replaying
from tests.helpers import entry_points
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Net,
    actions,
    assert_same,
    batches,
    build,
    by_closure,
    by_own_loop,
    sgd,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}


class Graph:
    """Callable, with its fields in a store, like the `Data` of torch_geometric."""

    def __init__(self, y):
        vars(self)["store"] = collections.UserDict(y=y)

    def __call__(self):
        return iter(self.store.items())

    def __getattr__(self, key):
        if key not in vars(self).get("store", ()):
            raise AttributeError(key)
        return self.store[key]

    def __setattr__(self, key, value):
        self.store[key] = value


@dataclasses.dataclass(slots=True)
class Slotted:
    y: torch.Tensor


class AttrDict(dict):
    def __init__(self, y):
        super().__init__(y=y)
        self.__dict__ = self


class DictWithAttributes(dict):
    def __init__(self, y):
        super().__init__()
        self.y = y


class Queue:
    def __init__(self, y):
        self.waiting = collections.deque([y])

    y = property(lambda self: self.waiting[-1], lambda self, y: self.waiting.append(y))


@dataclasses.dataclass
class Output(BaseModelOutput):
    """It refuses `pop` and `del`, and keeps each field as an item and as an attribute."""

    y: torch.Tensor | None = None


@pytest.mark.parametrize("kind", [Graph, Slotted, AttrDict, DictWithAttributes, Queue, Output])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("step", [by_closure, by_own_loop])
def test_a_replay_sees_the_batch_as_it_first_was(kind, in_place, step):
    (data,) = batches(1)

    class Shifting(Net):
        def forward(self, batch):
            batch.y = batch.y.sub_(5) if in_place else batch.y - 5
            return F.mse_loss(self.predict(data["x"]), batch.y)

    expected = build(Shifting, gain=LOUD)(kind(y=data["y"].clone()))
    model, batch = build(Shifting, gain=LOUD), kind(y=data["y"].clone())
    guard = Guard(model, sgd(model), **FP16)
    result = step(guard, model, batch)
    assert (guard.promoted, result.applied) == (["hot"], True)
    assert result.loss == pytest.approx(expected.item(), rel=1e-2)
    assert torch.equal(batch.y, data["y"] - 5)


class Measured(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.mean = torchmetrics.MeanMetric()
        self.more = torchmetrics.MetricCollection({"seen": torchmetrics.CatMetric()})

    def forward(self, batch):
        self.mean(batch["x"]), self.more(batch["y"][:, 0])
        return super().forward(batch)


@pytest.mark.parametrize("train", entry_points.ALL)
def test_a_metric_that_is_called_is_no_obstacle_and_counts_each_batch_once(train):
    model, stock = build(Measured, gain=LOUD), build(Measured, gain=LOUD)
    guard = train(model, sgd(model), batches(3), **FP16)
    train_stock(stock, sgd(stock), batches(3))
    assert (entry_points.promoted(guard), actions(guard)) == (["hot"], ["promote"])
    assert torch.equal(model.more["seen"].compute(), stock.more["seen"].compute())
    assert model.mean.compute().item() == pytest.approx(stock.mean.compute().item())


class Forgetful(nn.Module):
    """Takes back the memory of what it has kept, as the next run of a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.latest, self.history = torch.zeros(16, device=DEVICE), []

    def forward(self, x):
        if not is_replaying():
            self.latest.untyped_storage().resize_(0)
        self.history.append(self.latest)
        self.latest = x.detach().float().mean(0)
        return x


@pytest.mark.parametrize("step", [by_closure, by_own_loop])
def test_a_kept_tensor_whose_memory_is_gone_is_not_read(step):
    model, stock = build(gain=3e3, middle=Forgetful()), build(gain=3e3, middle=Forgetful())
    guard, data = Guard(model, sgd(model), **FP16), batches(4)
    data[3]["x"] *= 100
    assert all(step(guard, model, batch).applied for batch in data)
    assert (guard.promoted, len(model.middle.history)) == (["hot"], 4)
    assert_same(model, train_stock(stock, sgd(stock), data), tolerance=1e-2)
