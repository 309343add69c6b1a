"""A module that is running out of range is named before it overflows."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import Guard
from tests.helpers import entry_points
from tests.helpers.growing import (
    FP16,
    LIMIT,
    audited_steps,
    exponential,
    forecasts,
    growing,
    with_gains,
)
from tests.helpers.kit import Compiler, actions, assert_same, batches, build, sgd, train_stock
from tests.helpers.rows import rows


def train(data, model=None, loop=entry_points.closure, **settings):
    model = model or growing()
    return loop(model, sgd(model, 0.01), data, **FP16 | settings)


@pytest.mark.parametrize("loop", entry_points.ALL)
def test_the_warning_comes_once_and_before_the_overflow(loop, tmp_path):
    guard = train(exponential(190, 195), loop=loop, log_dir=tmp_path)
    warning, promotion = guard.incidents
    assert (warning.action, promotion.action) == ("warning", "promote")
    assert warning.module == promotion.module
    assert (warning.module.removeprefix("model."), warning.op) == ("hot", "mul")
    assert warning.step < 180 < promotion.step
    assert f'exclude=["{warning.module}"]' in warning.message
    assert int(re.search(r"about step (\d+)", warning.message)[1]) == pytest.approx(190, abs=5)
    assert len(audited_steps(tmp_path)) <= 6


def test_the_run_is_stocks_and_the_rule_prevents_the_overflow():
    data, model, stock = exponential(190, 195), growing(), growing()
    assert actions(train(data[:180], model, heal=False)) == ["warning"]
    assert_same(model, train_stock(stock, sgd(stock, 0.01), data[:180], torch.float16, 16))
    assert actions(train(data, exclude=["hot"])) == []


@pytest.mark.parametrize("loop", [entry_points.closure, entry_points.own_loop])
def test_a_compiled_model(loop):
    model = growing()
    guard = loop(Compiler("in place")(model), sgd(model, 0.01), exponential(190, 180), **FP16)
    assert [each.module for each in forecasts(guard)] == ["hot"]


def test_after_a_resume():
    data, model = exponential(400, 390), growing()
    saved = train(data[:3], model).state_dict() | {"step": 270}
    guard = Guard(model, sgd(model, 0.01), **FP16)
    guard.load_state_dict(saved)
    for batch in data[270:]:
        guard.step(model, batch)
    assert [each.module for each in forecasts(guard)] == ["hot"]


def test_after_a_rollback_that_set_the_growth_back():
    data, model = exponential(300, 290), growing()
    guard = train(data[:150], model)
    guard.rollback()
    for batch in data[100:]:
        guard.step(model, batch)
    assert actions(guard) == ["rollback", "warning"]


def test_modules_that_grow_together_share_a_warning_though_the_loss_grows_too():
    model = build(nn.Sequential, nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    model[2].weight.data *= 8
    guard = Guard(model, sgd(model, 0), dtype="fp16", init_scale=1)
    for step, batch in enumerate(batches(1) * 300):
        x = batch["x"] * 1e4 ** (step / 280)
        guard.step(lambda x: F.l1_loss(model(x).float(), x[:, :2]), x)
    (warning,) = forecasts(guard)
    promotion = next(each for each in guard.incidents if each.action == "promote")
    assert (warning.module, promotion.module) == ("2", "2")
    assert warning.step < promotion.step
    assert 'exclude=["2", "0"]' in warning.message


def test_a_level_run_near_the_limit_is_audited_no_sooner(tmp_path):
    guard = train(with_gains([LIMIT / 2.5] * 250), log_dir=tmp_path)
    assert (actions(guard), audited_steps(tmp_path)) == ([], [0, 100])
    figures = guard._run.metrics()
    assert figures["precision/headroom"] == pytest.approx(2.5, rel=0.01)
    assert 0 <= figures["precision/underflow"] < 1
    assert next(iter(rows(tmp_path, "headroom")[-1]["peaks"])) == "hot"


@pytest.mark.parametrize("settings", [{"audit": False}, {"dtype": "fp32"}])
def test_with_no_audit_there_is_no_figure(settings):
    assert "precision/headroom" not in train(with_gains([1, 1]), **settings)._run.metrics()


@pytest.mark.parametrize(
    ("last", "said"),
    [
        (900, "could be served in fp16: at most, hot reaches"),
        (45_000, "could be served in fp16, but only just"),
        (900_000, 'To serve it in fp32: exclude=["hot"]'),
    ],
)
def test_a_bf16_run_says_whether_it_could_be_served_in_fp16(last, said, caplog):
    caplog.set_level(logging.INFO, "precision_plugin")
    gains = [100 * (last / 100) ** min(step / 130, 1) for step in range(200)]
    guard = train(with_gains(gains), dtype="bf16")
    figures = guard._run.metrics()
    guard.close()
    assert said in caplog.text
    assert actions(guard) == []
    assert figures["precision/headroom"] > 1e30
    assert (figures["precision/fp16_headroom"] < 1) == (last > LIMIT)


def test_one_quiet_batch_does_not_make_a_model_fit_for_fp16(tmp_path):
    train(with_gains([70_000] + [60_000] * 100), dtype="bf16", log_dir=tmp_path)
    first, second = rows(tmp_path, "headroom")
    assert (first["unfit"], first["unfit_count"], second["unfit_count"]) == (["hot"], 1, 1)
    assert "unfit" not in second
