"""Weights that the user loads or resets stay loaded, and upkeep leaves rollback on."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import Guard
from tests.helpers import entry_points
from tests.helpers.kit import (
    actions,
    adam,
    assert_same,
    batches,
    blowing_up,
    build,
    by_closure,
    by_own_loop,
    only,
    train_stock,
)

BF16 = {"dtype": "bf16", "audit": False}
each_way = pytest.mark.parametrize("step", [by_closure, by_own_loop])


class Mlp(nn.Sequential):
    """It learns its task so well that its first weights are a hundred times worse."""

    def __init__(self, spare=0):
        super().__init__(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
        self.spare = nn.ParameterList(torch.ones(2) for _ in range(spare))
        self.before_forward = lambda batch: None

    def forward(self, batch):
        self.before_forward(batch)
        return F.mse_loss(self[2](self[1](self[0](batch["x"]))).float(), batch["y"])


def through_data(model, state):
    for name, weight in model.named_parameters():
        weight.data.copy_(state[name])


def replacing_data(model, state):
    for name, weight in model.named_parameters():
        weight.data = state[name].clone()


def head_alone(model, state):
    model[2].weight.data.copy_(state["2.weight"])


LOADS = [nn.Module.load_state_dict, through_data, replacing_data, head_alone]


def went_back_to(guard):
    return int(only(guard, "rollback").message.split("before step ")[1].split(".")[0])


@each_way
@pytest.mark.parametrize("load", LOADS)
def test_each_fold_of_a_cross_validation_is_stocks(step, load):
    model, stock, first = build(Mlp), build(Mlp), build(Mlp).state_dict()
    guard, optimizer = Guard(model, adam(model), **BF16), adam(stock)
    for _ in range(3):
        load(model, first), load(stock, first)
        for batch in batches(90):
            step(guard, model, batch)
        assert_same(model, train_stock(stock, optimizer, batches(90), torch.bfloat16))
    assert actions(guard) == []


@pytest.mark.parametrize("train", entry_points.ALL)
def test_a_load_inside_a_step_is_kept_through_every_entry_point(train):
    def run(train, **settings):
        model, first = build(Mlp), build(Mlp).state_dict()
        model.before_forward = lambda batch: batch["load"] and model.load_state_dict(first)
        data = [batch | {"load": index == 90} for index, batch in enumerate(batches(125))]
        return model, train(model, adam(model), data, **settings)

    model, guard = run(train, **BF16)
    assert actions(guard) == []
    assert_same(model, run(train_stock, dtype=torch.bfloat16)[0])


@each_way
@pytest.mark.parametrize("later", [1, 2, 9])
@pytest.mark.parametrize("bad", [(), (50,)])
def test_no_rollback_goes_back_past_a_load(step, later, bad):
    model, first = build(Mlp), build(Mlp).state_dict()
    guard = Guard(model, adam(model), **BF16)
    for index, batch in enumerate(batches(64, bad)):
        if index == 50:
            through_data(model, first)
        if index == 50 + len(bad) + later:
            model[0].weight.data[0, 0] = math.nan
        step(guard, model, batch)
    assert went_back_to(guard) >= 50


def test_a_small_edit_is_the_users_too_where_the_updates_are_smaller_still():
    model, first = build(Mlp), build(Mlp).state_dict()
    guard = Guard(model, torch.optim.Adam(model.parameters(), 1e-5), **BF16)
    for index, batch in enumerate(batches(55)):
        if index == 50:
            model.load_state_dict(first)
        model[0].weight.data *= math.nan if index == 53 else 1
        guard.step(model, batch)
    assert went_back_to(guard) >= 50


@pytest.mark.parametrize("which", [1, 50, 96])
def test_any_one_weight_of_a_large_model_can_be_reset(which):
    model = build(Mlp, spare=100)
    guard = Guard(model, adam(model), **BF16)
    for index, batch in enumerate(batches(55)):
        if index == 50:
            nn.init.zeros_(model.spare[which])
        model[0].weight.data *= math.nan if index == 53 else 1
        guard.step(model, batch)
    assert actions(guard) == ["rollback"]
    assert not model.spare[which].any()


@each_way
@pytest.mark.parametrize("victim", ["0.weight", "2.weight", "2.bias"])
def test_a_wreck_is_rolled_back_whoever_made_it(step, victim):
    model = build(Mlp)
    guard = Guard(model, adam(model), **BF16)
    for index, batch in enumerate(batches(60)):
        model.get_parameter(victim).data *= 1e4 if index == 50 else 1
        step(guard, model, batch)
    assert went_back_to(guard) == 32


def test_far_larger_weights_that_do_well_are_no_wreck():
    model = build(Mlp)
    guard = Guard(model, adam(model), **BF16)
    for index, batch in enumerate(batches(54)):
        if index == 50:
            for weight, factor in zip(model.parameters(), (64, 64, 1 / 64, 1), strict=True):
                weight.data *= factor
        model[0].weight.data *= math.nan if index == 51 else 1
        guard.step(model, batch)
    assert went_back_to(guard) == 50


@torch.no_grad()
def clipping(model, index):
    for weight in model.parameters():
        weight.clamp_(-0.4, 0.4)


def noise(model, index):
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn_like(weight)


def decay_now_and_then(model, index):
    model[0].weight.data *= 0.9 if index % 5 == 0 else 1


def average_swapped_in_and_out(model, index):
    if index % 15 == 0:
        own = copy.deepcopy(model.state_dict())
        model.load_state_dict({name: 0 * value for name, value in own.items()})
        model.load_state_dict(own)


UPKEEP = [clipping, noise, decay_now_and_then, average_swapped_in_and_out]


@pytest.mark.parametrize("upkeep", UPKEEP)
@pytest.mark.parametrize("spare", [0, 100])
def test_upkeep_leaves_the_snapshots_as_they_were(upkeep, spare, caplog):
    model = build(Mlp, spare)
    guard = Guard(model, adam(model), **BF16)
    for index, batch in enumerate(batches(120)):
        if index == 20:  # it takes a few edits to see that they are a habit
            caplog.set_level("INFO", "precision_plugin")
        upkeep(model, index)
        model[0].weight.data *= math.nan if index == 118 else 1
        guard.step(model, batch)
    assert went_back_to(guard) == 100
    assert "outside the optimizer" not in caplog.text


@each_way
def test_a_blow_up_that_clipping_half_undoes_is_still_rolled_back(step):
    model = build(Mlp)
    guard = Guard(model, blowing_up(adam(model), after=80, factor=-100), **BF16)
    for batch in batches(100):
        for weight in model.parameters():
            weight.data.clamp_(-1.5, 1.5)
        step(guard, model, batch)
    assert went_back_to(guard) == 64


def test_a_load_is_seen_among_the_edits_of_every_step():
    model, first = build(Mlp), build(Mlp).state_dict()
    guard = Guard(model, adam(model), **BF16)
    for index, batch in enumerate(batches(85)):
        if index == 80:
            model.load_state_dict(first)
        clipping(model, index)
        model[0].weight.data *= math.nan if index == 83 else 1
        guard.step(model, batch)
    assert went_back_to(guard) >= 80


@pytest.mark.parametrize("train", entry_points.ALL)
def test_an_edit_by_a_hook_of_the_optimizer_is_the_optimizers_own(train):
    def spoil(*_):
        step = next(steps)
        model[0].weight.data += {50: 0.4, 53: math.nan}.get(step, 0)

    model, steps = build(Mlp), itertools.count()
    (optimizer := adam(model)).register_step_pre_hook(spoil)
    assert went_back_to(train(model, optimizer, batches(56), **BF16)) < 50
