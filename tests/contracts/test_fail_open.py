"""When a means of protection fails, the run goes on as stock's would, and the guard says so."""

import logging

import pytest
import torch

from precision_plugin import Guard, is_replaying
from tests.helpers import entry_points as ways
from tests.helpers.kit import (
    Apply,
    Net,
    actions,
    adam,
    assert_same,
    batches,
    build,
    only,
    train_stock,
)

every_way = pytest.mark.parametrize("train", ways.ALL)


def is_watched():
    return torch._C._len_torch_dispatch_stack() > 0


def refusing_watch(error):
    def forward(x):
        if is_watched():
            raise error("not while watched")
        return x

    return forward


def refusing_watch_in_backward(error):
    def forward(x):
        if x.requires_grad:
            x.register_hook(refusing_watch(error))
        return x

    return forward


class Unrepeatable(Net):
    error = KeyError

    def forward(self, batch):
        if is_replaying():
            raise self.error("this batch is gone")
        return super().forward(batch)


@every_way
@pytest.mark.parametrize("where", [refusing_watch, refusing_watch_in_backward])
@pytest.mark.parametrize("error", [AssertionError, torch.OutOfMemoryError])
def test_a_model_that_cannot_be_audited_trains_as_in_stock(train, where, error, caplog):
    caplog.set_level(logging.DEBUG, "precision_plugin")
    stock, data = build(batch_norm=True, dropout=0.1), batches(8)
    train_stock(stock, adam(stock), data, torch.bfloat16)
    model = build(batch_norm=True, dropout=0.1, middle=Apply(where(error)))
    guard = train(model, adam(model), data, dtype="bf16")
    guard.close()
    assert_same(model, stock)
    assert actions(guard) == ["failure"]
    assert "audit failed" in guard.incidents[0].message
    assert any(r.levelno == logging.DEBUG and "Traceback" in r.getMessage() for r in caplog.records)


@every_way
@pytest.mark.parametrize("error", [KeyError, OSError, torch.OutOfMemoryError])
def test_with_no_replay_a_fault_costs_what_it_costs_in_stock(train, error, caplog):
    data = batches(20)
    for batch in data[2::4]:
        batch["x"] *= 1e5
    stock, model = build(), build(Unrepeatable)
    model.error = error
    train_stock(stock, adam(stock), data, torch.float16)
    guard = train(model, adam(model), data, dtype="fp16", init_scale=256)
    guard.close()
    assert_same(model, stock)
    assert guard.loss_scale == 256 / 2**5
    assert "this batch is gone" in only(guard, "failure").message or error is torch.OutOfMemoryError
    # Not any summary: a guard of an earlier test gives its own whenever it is collected.
    summary = next(each for each in caplog.messages if each.startswith("After 20 steps"))
    assert "The replay failed 3 times in a row and was given up" in summary


@every_way
def test_with_no_replay_a_nan_gradient_is_still_not_applied(train):
    model, data = build(Unrepeatable), batches(6, bad=[2])
    guard = train(model, adam(model), data, dtype="bf16")
    assert actions(guard) == ["failure", "skip"]
    assert all(weight.isfinite().all() for weight in model.parameters())


@every_way
def test_the_users_own_exception_in_an_audited_step_still_raises(train):
    errors = [ValueError("mine, and only once")]

    def once(x):
        if errors:
            raise errors.pop()
        return x

    model = build(middle=Apply(once))
    with pytest.raises(ValueError, match="mine"):
        train(model, adam(model), batches(2), dtype="bf16")


@every_way
def test_running_out_of_memory_unwatched_too_is_the_users(train):
    def never_fits(x):
        raise torch.OutOfMemoryError("too large")

    model = build(middle=Apply(never_fits))
    with pytest.raises(torch.OutOfMemoryError):
        train(model, adam(model), batches(2), dtype="bf16")


def test_a_state_that_cannot_be_saved_costs_only_the_snapshots(caplog):
    class Unsavable:
        def state_dict(self):
            raise NotImplementedError("no state here")

        load_state_dict = state_dict

    stock, model, data = build(), build(), batches(8)
    train_stock(stock, adam(stock), data, torch.bfloat16)
    guard = Guard(model, adam(model), dtype="bf16")
    guard.register(average=Unsavable())
    assert all(guard.step(model, batch).applied for batch in data)
    assert_same(model, stock)
    assert set(actions(guard)) == {"failure"}
    assert "The snapshot failed 3 times in a row and was given up" in caplog.text
