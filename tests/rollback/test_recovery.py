"""Rollback, budgets and saved state."""

import io
import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from precision_plugin import Guard, RecoveryError, SettingsError
from tests.helpers.kit import (
    LOUD,
    actions,
    adam,
    assert_same,
    attachments,
    batches,
    build,
    only,
    sgd,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}


def run(guard, model, data):
    return [guard.step(model, batch).applied for batch in data]


def spoil(tensor):
    tensor.data.view(-1)[0] = math.nan


def test_a_rollback_rewinds_the_ema_and_promotions_but_not_the_schedule():
    model, data = build(gain=5e3), batches(7)
    data[5]["x"] *= 100
    optimizer, ema = sgd(model), AveragedModel(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, gamma=0.5)
    guard = Guard(model, optimizer, scheduler, **FP16)
    guard.register(ema=ema)
    for batch in data[:6]:
        guard.step(model, batch)
        ema.update_parameters(model)
    assert guard.promoted == ["hot"]
    spoil(model.embed.weight)
    assert run(guard, model, data[6:]) == [False]
    assert "embed.weight is no longer finite" in only(guard, "rollback").message
    assert (guard.promoted, attachments(model), ema.n_averaged) == ([], [], 4)
    assert optimizer.param_groups[0]["lr"] == 0.025


@pytest.mark.parametrize("victim", ["exp_avg", "exp_avg_sq"])
def test_damage_that_the_loss_does_not_show_never_enters_a_snapshot(victim):
    model = build(batch_norm=True)
    optimizer = adam(model)
    guard = Guard(model, optimizer, **FP16)
    run(guard, model, batches(4))
    spoil(optimizer.state[model.hot.bias][victim])
    run(guard, model, batches(1))
    assert victim in only(guard, "rollback").message
    stock = build(batch_norm=True)
    assert_same(model, train_stock(stock, adam(stock), batches(2) + batches(1), torch.half))


def test_exploded_weights_are_rolled_back_and_not_promoted():
    model = build()
    guard = Guard(model, sgd(model), **FP16)
    run(guard, model, batches(3))
    model.head.weight.data *= 1e6
    assert run(guard, model, batches(2)) == [False, True]
    assert (actions(guard), guard.promoted) == (["rollback"], [])


def test_a_snapshot_survives_being_restored():
    model = build()
    guard = Guard(model, adam(model), lr_backoff=1, **FP16)
    run(guard, model, batches(5))
    for _ in range(3):
        spoil(model.hot.weight)
        assert run(guard, model, batches(2)) == [False, True]
    stock = build()
    assert_same(model, train_stock(stock, adam(stock), batches(2) + batches(2)[1:], torch.half))


def test_rollbacks_have_a_budget_and_the_model_is_left_good():
    model = build()
    guard = Guard(model, sgd(model, lr=math.inf), max_rollbacks=2, **FP16)
    with pytest.raises(RecoveryError, match=r"(?s)max_rollbacks=2.*lower learning rate"):
        run(guard, model, batches(20))
    assert_same(model, build())


def test_skips_are_counted_over_the_last_thousand_steps():
    model, bad = build(), batches(1, bad=[0])
    guard = Guard(model, sgd(model), max_skips=1, **FP16)
    run(guard, model, bad)
    guard.load_state_dict(guard.state_dict() | {"step": 1000})
    assert run(guard, model, bad) == [False]
    with pytest.raises(RecoveryError, match="2 of the last 1,000"):
        run(guard, model, bad)


def test_with_snapshots_off_damage_is_an_error():
    model = build()
    guard = Guard(model, sgd(model), snapshot_every=None, **FP16)
    run(guard, model, batches(1))
    spoil(model.hot.weight)
    with pytest.raises(RecoveryError, match=r"hot\.weight.*snapshot_every=None"):
        run(guard, model, batches(1))


def test_weights_that_start_as_nan_are_an_error():
    model = build()
    spoil(model.hot.weight)
    with pytest.raises(RecoveryError, match=r"step 0: hot\.weight"):
        run(Guard(model, sgd(model), **FP16), model, batches(1))


def test_a_mask_buffer_is_no_damage():
    model = build()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    assert run(Guard(model, sgd(model), **FP16), model, batches(3)) == [True] * 3


def test_a_resumed_run_is_the_run_that_never_stopped():
    def start():
        model = build(gain=LOUD)
        optimizer = adam(model)
        return model, optimizer, Guard(model, optimizer, growth_interval=4, **FP16)

    first, second, file = start(), start(), io.BytesIO()
    run(first[2], first[0], batches(3))
    torch.save([each.state_dict() for each in first], file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for each, state in zip(second, saved, strict=True):
        each.load_state_dict(state)
    for model, _, guard in (first, second):
        run(guard, model, batches(3))
    assert_same(second[0], first[0])
    assert second[2].state_dict() == first[2].state_dict()
    assert (second[2].incidents, second[2].loss_scale) == ([], 512)


FORMAT_1 = {
    "format": 1,
    "step": 12,
    "dtype": "fp16",
    "hardware": ["Tesla T4 (torch 2.11.0)"],
    "loss_scale": 1024.0,
    "good_steps": 3,
    "regions": {"hot": "own", "norm": "tree", "drop": "half", "head": "kept"},
    "lr_factor": 0.25,
    "budgets": {"recent_skips": [4], "rollbacks": 1, "since_rollback": 2},
    "incident_counts": {"promote": 2, "skip": 1, "rollback": 1},
}


def test_format_1_opens_whole():
    model = build()
    guard = Guard(model, sgd(model), dtype="fp16")
    here = {"hardware": guard.state_dict()["hardware"]}
    guard.load_state_dict(FORMAT_1)
    assert (guard.state_dict(), guard.promoted) == (FORMAT_1 | here, ["hot", "norm"])


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"scale": 2.0}, "no 'format'"),
        (FORMAT_1 | {"format": 99}, "format 99"),
        (FORMAT_1 | {"budgets": None}, "damaged"),
        (FORMAT_1 | {"regions": {"hott": "own"}}, "another model.*'hot'"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, cause):
    model = build()
    guard = Guard(model, sgd(model), dtype="fp16")
    before = guard.state_dict()
    with pytest.raises(SettingsError, match=cause):
        guard.load_state_dict(state)
    assert guard.state_dict() == before
