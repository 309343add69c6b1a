"""A burst in the learning rate costs one rollback and a few steps. A harmless one costs nothing."""

import copy
import itertools
import math

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from precision_plugin import Guard, protect
from precision_plugin.rollback import memory
from tests.helpers import entry_points
from tests.helpers.entry_points import make_hf_trainer
from tests.helpers.kit import (
    actions,
    assert_same,
    build,
    by_closure,
    by_own_loop,
    only,
    train_stock,
)
from tests.helpers.regression import Regression, data, score

QUICK = {"dtype": "bf16", "audit": False}
RATE, AT = 0.02, 55
each_way = pytest.mark.parametrize("step", [by_closure, by_own_loop])


def burst(factor, steps=5):
    return lambda update: factor if 0 <= update - AT < steps else 1


class Adam(torch.optim.Adam):
    """Notes the rates that its updates use."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.used = []

    def _init_group(self, group, *lists):
        self.used.append(float(group["lr"]))
        return super()._init_group(group, *lists)


def scheduled(model, schedule):
    """Return an Adam that sets its own rate after each update, as a scheduler does."""
    optimizer, updates = Adam(model.parameters(), RATE * schedule(0)), itertools.count(1)

    def follow(*_):
        optimizer.param_groups[0]["lr"] = RATE * schedule(next(updates))

    optimizer.register_step_post_hook(follow)
    return optimizer


@pytest.mark.parametrize("train", entry_points.ALL)
def test_the_rest_of_a_burst_is_left_out_through_every_entry_point(train):
    model = build(Regression)
    optimizer = scheduled(model, burst(300, steps=20))
    guard = train(model, optimizer, data(90), **QUICK)
    rollback = only(guard, "rollback")
    assert f"before step {AT}." in rollback.message
    assert "updates use the 0.02 from before" in rollback.message
    assert AT < rollback.step < AT + 10
    assert set(optimizer.used[rollback.step :]) == {RATE}
    assert (guard.state_dict()["lr_factor"], score(model) < 0.12) == (1, True)


@each_way
@pytest.mark.parametrize("factor", [30, 100])
def test_harm_that_is_no_blow_up_is_undone_once_the_burst_has_passed(step, factor):
    model = build(Regression)
    guard = Guard(model, scheduled(model, burst(factor, steps=1)), **QUICK)
    for batch in data(80):
        step(guard, model.loss, batch)
    rollback = only(guard, "rollback")
    assert f"jumped from 0.02 to {RATE * factor:.3g} at step {AT}" in rollback.message
    assert f"before step {AT}." in rollback.message
    assert (rollback.step, score(model) < 0.12) == (AT + 5, True)


@each_way
def test_in_warn_mode_a_burst_gets_one_warning_and_is_applied(step):
    model = build(Regression)
    optimizer = scheduled(model, burst(100))
    guard = Guard(model, optimizer, divergence="warn", **QUICK)
    for batch in data(90):
        step(guard, model.loss, batch)
    assert (actions(guard), optimizer.used.count(100 * RATE)) == (["warning"], 5)


SCHEDULES = {
    "a harmless burst": lambda update: burst(4)(update) / 10,
    "a helpful burst": lambda update: burst(100)(update) / 100,
    "a warm-up that ends in a jump": lambda update: 1 if update >= AT else 0.01,
    "a warm-up from next to nothing": lambda update: min(1, 1e-8 + update / 30),
    "a restart": lambda update: 1 if update % 30 < 5 else 0.01,
    "a rate that takes turns": lambda update: 0.5 if update >= AT and update % 2 else 0.1,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_that_does_no_harm_gives_stocks_bits(name):
    model, stock = build(Regression), build(Regression)
    guard = entry_points.closure(model, scheduled(model, SCHEDULES[name]), data(135), **QUICK)
    assert (actions(guard), guard._run.rollback.bursts.current) == ([], None)
    assert_same(
        model, train_stock(stock, scheduled(stock, SCHEDULES[name]), data(135), torch.bfloat16)
    )


@each_way
@pytest.mark.parametrize("later", [0, 12])
def test_a_new_task_that_comes_with_a_harmless_burst_is_left_alone(step, later):
    model = build(Regression)
    guard = Guard(model, scheduled(model, lambda update: burst(4)(update) / 2), **QUICK)
    for index, batch in enumerate(data(90)):
        step(guard, model.loss, batch | {"y": batch["y"] + 4 * (index >= AT + later)})
    assert actions(guard) == []


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_rollback_for_nan_leaves_out_the_rest_too_and_only_of_the_group_that_jumped(as_tensor):
    model = build(Regression)
    rates = [torch.tensor(rate) if as_tensor else rate for rate in (2**-6, 2**-8)]
    groups = [{"params": model.net[2 * i].parameters(), "lr": rates[i]} for i in range(2)]
    optimizer = Adam(groups)
    guard = Guard(model, optimizer, LambdaLR(optimizer, [burst(1), burst(64, 8)]), **QUICK)
    for index, batch in enumerate(data(70)):
        if index == AT + 1:
            model.net[0].weight.data[0, 0] = math.nan
        guard.step(model, batch)
        assert optimizer.param_groups[1]["lr"] == (2**-2 if AT <= index + 1 < AT + 9 else 2**-8)
    assert f"before step {AT}." in only(guard, "rollback").message
    assert set(optimizer.used[::2]) == {2**-6}
    assert [rate for rate in optimizer.used[1::2] if rate != 2**-8] == [2**-2]


def test_a_rate_that_stays_up_is_tried_again_in_the_end(monkeypatch):
    monkeypatch.setattr("precision_plugin.rollback.bursts._LONGEST_UNDONE", 20)
    model = build(Regression)
    optimizer = scheduled(model, lambda update: burst(4, steps=100)(update) / 4)
    guard = Guard(model, optimizer, **QUICK)
    for index, batch in enumerate(data(80)):
        model.net[0].weight.data *= math.nan if index == AT + 1 else 1
        guard.step(model, batch)
    assert optimizer.used[AT:] == [RATE, *[RATE / 4] * 19, *[RATE] * 4]


@pytest.mark.parametrize("divergence", ["rollback", "eager"])
def test_the_trainers_schedule_gets_past_a_burst_though_it_waits_for_lost_steps(divergence):
    model = build(Regression)
    optimizer = Adam(model.parameters(), RATE)
    trainer = make_hf_trainer(model, optimizer, data(90))
    trainer.lr_scheduler = LambdaLR(optimizer, burst(100))
    guard = protect(trainer, divergence=divergence, **QUICK)
    trainer.train()
    assert (actions(guard).count("rollback"), guard.state_dict()["lr_factor"]) == (1, 1)
    assert (optimizer.param_groups[0]["lr"], score(model) < 0.12) == (RATE, True)


@each_way
@pytest.mark.parametrize("is_harmful", [False, True])
def test_the_gradient_finds_harm_that_the_noise_of_small_batches_hides(step, is_harmful):
    model = build(Regression)
    optimizer = scheduled(model, lambda update: 1e-4 if update > AT else 1)

    def jump(*_):
        """Undo the update at the high rate, so that the harm is exactly what this adds."""
        if len(optimizer.used) == AT:
            optimizer.param_groups[0]["lr"] = 50 * RATE
        elif len(optimizer.used) == AT + 1:
            model.load_state_dict(before)
            model.net[2].bias.data += 0.25 * is_harmful
        before.update(copy.deepcopy(model.state_dict()))

    before = {}
    optimizer.register_step_post_hook(jump)
    guard = Guard(model, optimizer, **QUICK)
    for index, batch in enumerate(data(90)):
        noise = 0.5 * (index % 2) * batch["x"][:, 2:].prod(1, keepdim=True)
        step(guard, model.loss, batch | {"y": batch["y"] + noise})
    assert actions(guard) == ["rollback"] * is_harmful
    assert all("the gradient blames those updates" in each.message for each in guard.incidents)


@pytest.mark.parametrize(("factor", "action"), [(100, "rollback"), (17, "warning")])
def test_with_no_snapshot_only_serious_harm_is_worth_going_back_to_a_checkpoint(
    monkeypatch, factor, action
):
    monkeypatch.setattr(memory, "free_bytes", lambda: 100)
    model, saving = build(Regression), {"save_strategy": "steps", "save_steps": 40}
    trainer = make_hf_trainer(model, scheduled(model, burst(factor, steps=1)), data(75), **saving)
    guard = protect(trainer, **QUICK)
    trainer.train()
    assert "the learning rate jumped" in only(guard, action).message
    assert ("checkpoint-40" in guard.incidents[0].message) == (action == "rollback")


def test_a_rollback_that_was_asked_for_leaves_a_planned_rise_alone():
    def warm_up_late(update):
        return 0.01 if update < AT else min(1, (update - AT + 1) / 20)

    model = build(Regression)
    guard = Guard(model, optimizer := scheduled(model, warm_up_late), **QUICK)
    for index, batch in enumerate(data(90)):
        if index == AT + 10:
            guard.rollback()
        guard.step(model.loss, batch)
    assert optimizer.used == [RATE * warm_up_late(update) for update in range(90)]
