"""The code between a loop's model calls is healed like any other, and only with proof."""

import math

import pytest
import torch
import torch.nn.functional as F

from precision_plugin import Guard, protect
from tests.helpers.kit import Predictor, actions, assert_same, batches, build, line_of, only, sgd
from tests.helpers.torch_loops import BF16, autocast, recipe


def by_guard(model, data, criterion):
    guard = Guard(model, sgd(model), max_grad_norm=1.0, dtype="bf16")
    for batch in data:
        with guard.autocast():
            loss = criterion(model(batch["x"]), batch["y"])
        guard.backward(loss)
        guard.step()
    return guard


def by_the_line(model, data, criterion):
    guard = protect(model, optimizer := sgd(model))
    recipe(model, optimizer, data, BF16, criterion)
    return guard


each_way = pytest.mark.parametrize("train", [by_guard, by_the_line])


def saturating(output, target):
    """A label of 9 makes the sigmoid exactly 1 in bf16."""
    return (
        F.mse_loss(output, target.clamp(-3, 3))
        - 0.01 * (1 - (output * 0.1 + target.bfloat16()).sigmoid()).log().mean()
    )


def saturated_in(steps, count):
    data = batches(count)
    for index, batch in enumerate(data):
        batch["y"].clamp_(-2, 2)[0, 0] = 9 if index in steps else 0
    return data


@each_way
def test_a_fault_that_returns_is_traced_to_its_line(train):
    guard = train(build(Predictor), saturated_in(range(3, 9), 9), saturating)
    assert (actions(guard), guard.promoted) == (["skip", "promote"], [""])
    assert "sigmoid" in line_of(only(guard, "promote"), __file__)


@each_way
def test_a_rare_fault_is_waited_for_longer_each_time(train):
    guard = train(build(Predictor), saturated_in([3, 20, 60], 62), saturating)
    assert actions(guard) == ["skip", "skip", "promote"]


@each_way
def test_bad_labels_promote_nothing(train):
    data, reference, model = batches(12), build(Predictor), build(Predictor)
    for index in (0, 4, 5, 6):
        data[index]["y"][0, 0] = math.nan
    recipe(reference, sgd(reference), data[1:4] + data[7:], BF16)
    assert actions(train(model, data, F.mse_loss)) == ["skip"] * 4
    assert_same(model, reference)


@each_way
def test_a_replay_runs_none_of_the_users_loss_code_and_edits_nothing_of_theirs(train):
    calls, total = [], torch.zeros((), device=batches(1)[0]["y"].device)

    def criterion(output, target):
        calls.append(total.add_(1))
        return saturating(output, target) + 0 * total

    guard = train(build(Predictor), saturated_in(range(4), 4), criterion)
    assert (guard.promoted, len(calls), total.item()) == ([""], 4, 4)


@each_way
def test_a_hand_written_backward_is_run_once(train):
    backwards = []

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            backwards.append(gradient)
            return gradient

    guard = train(build(Predictor), batches(4), lambda out, y: F.mse_loss(Counted.apply(out), y))
    assert (guard.incidents, len(backwards)) == ([], 4)


def test_the_users_autocast_is_theirs_again_after_the_block():
    model = build(Predictor)
    assert by_the_line(model, saturated_in([0], 1), saturating).promoted == [""]
    x = batches(1)[0]["x"]
    with autocast(BF16):
        assert (model(x).dtype, (x @ x.T).dtype) == (torch.float32, torch.float32)
    with autocast(BF16):
        assert (x @ x.T).dtype == BF16
