"""SAM by hand: backward, climb the gradient, backward, go back, step."""

import pytest
import torch
import torch.nn.functional as F

from precision_plugin import Guard, protect
from tests.helpers.kit import Predictor, actions, batches, build, sgd
from tests.helpers.torch_loops import BF16, autocast


@torch.no_grad()
def climb(model, goes_back_by):
    weights = [each for each in model.parameters() if each.grad is not None]
    size = torch.stack([each.grad.norm() for each in weights]).norm()
    moves, homes = [0.05 * each.grad / size for each in weights], [w.clone() for w in weights]
    torch._foreach_add_(weights, moves)
    model.zero_grad()
    undo = {"copy": (torch._foreach_copy_, homes), "subtraction": (torch._foreach_sub_, moves)}
    function, operands = undo[goes_back_by]
    return torch.no_grad()(lambda: function(weights, operands))


def train(model, data, context, backward, step, goes_back_by):
    def one_pass(batch):
        with context():
            loss = F.mse_loss(model(batch["x"]), batch["y"])
        backward(loss)
        return loss.item()

    for batch in data:
        model.zero_grad()
        loss = one_pass(batch)
        go_back = climb(model, goes_back_by)
        one_pass(batch)
        go_back()
        step()
    return loss


@pytest.mark.parametrize("goes_back_by", ["copy", "subtraction"])
def test_a_first_scale_that_is_too_high(goes_back_by):
    model = build(Predictor, batch_norm=True)
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=2.0**20)
    loss = train(model, batches(60), guard.autocast, guard.backward, guard.step, goes_back_by)
    assert (loss < 0.3, guard.promoted) == (True, [])
    assert actions(guard).count("rollback") <= (goes_back_by == "subtraction")


@pytest.mark.parametrize("goes_back_by", ["copy", "subtraction"])
def test_a_nan_batch_costs_only_its_step(goes_back_by):
    model = build(Predictor, batch_norm=True)
    guard, data = protect(model, optimizer := sgd(model)), batches(60, bad=[20])
    backward = torch.Tensor.backward
    loss = train(model, data, lambda: autocast(BF16), backward, optimizer.step, goes_back_by)
    assert (loss < 0.3, actions(guard)) == (True, ["skip"])
