"""A guard that protects less than it seems to says so, once, with the line to change."""

import pytest
import torch
import torch.nn.functional as F

from precision_plugin import Guard, protect
from tests.helpers.kit import Predictor, batches, build, sgd
from tests.helpers.torch_loops import BF16, recipe


@pytest.fixture
def said(caplog):
    def only_warning():
        (record,) = [each for each in caplog.records if each.levelname == "WARNING"]
        return record.getMessage()

    return only_warning


def test_a_guard_that_is_only_added(said):
    model = build(Predictor)
    guard = Guard(model, optimizer := sgd(model), dtype="bf16")
    recipe(model, optimizer, batches(10), BF16)
    assert "replace Guard(model, optimizer) by protect(model, optimizer)" in said()
    guard.close()
    assert not any(each._post_accumulate_grad_hooks for each in model.parameters())


def test_a_forward_outside_the_guards_autocast(said):
    model = build(Predictor)
    guard = Guard(model, sgd(model), dtype="bf16")
    for batch in batches(10):
        guard.backward(F.mse_loss(model(batch["x"]), batch["y"]))
        guard.step()
    assert "inside `with guard.autocast():`" in said()


def test_a_loop_with_no_autocast(said):
    model = build(Predictor)
    protect(model, optimizer := sgd(model))
    recipe(model, optimizer, batches(10), torch.float32)
    assert "no half arithmetic" in said()


def test_a_loop_that_steps_another_optimizer(said):
    model = build(Predictor)
    guard = protect(model, sgd(model))
    recipe(model, sgd(model), batches(10), BF16)
    assert ("no update" in said(), guard.incidents) == (True, [])


def test_a_dtype_that_the_loop_does_not_use(said):
    model = build(Predictor)
    guard = protect(model, optimizer := sgd(model), dtype="fp16")
    recipe(model, optimizer, batches(10), BF16)
    assert ("the loop's autocast is bf16" in said(), guard.dtype) == (True, BF16)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_loop_that_is_as_it_was_declared_is_told_nothing(dtype, caplog):
    model = build(Predictor)
    protect(model, optimizer := sgd(model), dtype=dtype)
    recipe(model, optimizer, batches(10), dtype)
    assert [each for each in caplog.records if each.levelname == "WARNING"] == []
