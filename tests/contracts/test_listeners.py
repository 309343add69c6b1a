"""`on_incident`: each incident is told once its step is over, and a listener can end the run."""

import asyncio

import pytest
import torch

from precision_plugin import (
    Guard,
    RecoveryError,
    SafeMixedPrecision,
    SettingsError,
    is_replaying,
    protect,
)
from precision_plugin.reporting.incidents import IncidentLog
from tests.helpers import entry_points
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Net,
    Predictor,
    actions,
    adam,
    assert_same,
    batches,
    blowing_up,
    build,
    run_python,
    sgd,
)

every_entry_point = pytest.mark.parametrize("train", entry_points.ALL)
FP16 = {"dtype": "fp16", "init_scale": 256}


@pytest.fixture
def listen(monkeypatch):
    """Give a listener to every run to come. The helpers return the guard only at the end."""

    def give(function):
        init = IncidentLog.__init__
        monkeypatch.setattr(IncidentLog, "__init__", lambda log: init(log) or log.listen(function))

    return give


def raising(action):
    def stop(incident):
        if incident.action == action:
            raise LookupError(incident.step)

    return stop


@every_entry_point
@pytest.mark.parametrize("observe", [False, True])
def test_each_is_told_in_order_before_the_next_step_and_in_no_replay(train, observe, listen):
    model, heard, forwards = build(Net, LOUD), [], []
    model.register_forward_pre_hook(lambda *_: None if is_replaying() else forwards.append(1))
    listen(lambda incident: heard.append((incident, len(forwards), is_replaying())))
    guard = train(model, adam(model), batches(8, bad=[3]), observe=observe, **FP16)
    assert {"promote", "skip"} <= set(actions(guard))
    assert heard == [(each, each.step + 1, False) for each in guard.incidents]


@every_entry_point
@pytest.mark.parametrize(("action", "steps"), [("promote", 1), ("skip", 4), ("rollback", 31)])
def test_what_it_raises_ends_the_run_with_that_step_complete(train, action, steps, listen):
    def start():
        model = build(Net, LOUD if action == "promote" else 1, batch_norm=True)
        return model, blowing_up(sgd(model), after=29)

    (model, optimizer), (reference, its_optimizer) = start(), start()
    data = batches(40, bad=[3])
    train(reference, its_optimizer, data[:steps], **FP16)
    listen(raising(action))
    with pytest.raises(LookupError, match=str(steps - 1)):
        train(model, optimizer, data, **FP16)
    assert_same(model, reference)


def test_a_guard_can_go_on_after_it():
    model, reference = build(Net, LOUD), build(Net, LOUD)
    entry_points.closure(reference, adam(reference), batches(3), **FP16)
    guard, heard = Guard(model, adam(model), **FP16), []
    guard.on_incident(raising("promote"))
    guard.on_incident(heard.append)
    first, *rest = batches(3)
    with pytest.raises(LookupError):
        guard.step(model, first)
    for batch in rest:
        guard.step(model, batch)
    guard.close()
    assert_same(model, reference)
    assert heard == guard.incidents


def test_a_plugin_takes_one_before_its_run_and_keeps_it_for_the_next():
    plugin, heard = SafeMixedPrecision(**FP16), []
    assert plugin.on_incident(heard.append) == heard.append
    for model in (build(Net, LOUD).half(), build(Net, LOUD)):
        make_trainer(precision=plugin).fit(Task(model, adam(model)), loader(batches(2)))
        plugin.guard.close()
    assert [each.action for each in heard] == ["upcast", "promote", "promote"]


def test_it_hears_of_what_was_done_in_making_the_guard():
    model, heard = build().half(), []
    guard = Guard(model, adam(model), **FP16)
    guard.on_incident(heard.append)
    guard.step(model, batches(1)[0])
    assert [each.action for each in heard] == ["upcast"]


def test_it_hears_before_the_guard_stops_the_run():
    model, heard = build(), []
    guard = Guard(model, adam(model), max_skips=1, **FP16)
    guard.on_incident(heard.append)
    first, second = batches(2, bad=[0, 1])
    guard.step(model, first)
    with pytest.raises(RecoveryError):
        guard.step(model, second)
    assert [each.step for each in heard] == [0, 1]


def test_it_may_roll_back():
    model, heard = build(), []
    guard = Guard(model, adam(model), **FP16)
    guard.on_incident(lambda incident: incident.action == "skip" and guard.rollback())
    guard.on_incident(heard.append)
    for batch in batches(6, bad=[3]):
        guard.step(model, batch)
    assert [each.action for each in heard] == actions(guard) == ["skip", "rollback"]


@pytest.mark.parametrize("is_served", [False, True])
def test_it_hears_of_an_evaluation_at_once(is_served):
    model, heard = build(Predictor, LOUD), []
    guard = protect(model) if is_served else protect(model, adam(model))
    guard.on_incident(heard.append)
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16):
        model(batches(1)[0]["x"])
    assert [each.module for each in heard] == ["hot"]


@pytest.mark.slow
def test_it_hears_at_exit_of_a_step_that_never_ended():
    program = """
from precision_plugin import protect
from tests.helpers.kit import *
model = build(Net, LOUD)
guard = protect(model, adam(model), observe=True)
guard.on_incident(lambda incident: print(incident.module))
with torch.autocast(DEVICE, torch.float16):
    assert model(batches(1)[0]).isfinite()
"""
    assert run_python("-c", program).stdout == "hot\n"


def test_what_is_no_function_is_refused():
    model = build()
    for owner in (SafeMixedPrecision(), Guard(model, adam(model))):
        with pytest.raises(SettingsError, match="takes a function"):
            owner.on_incident("https://example.org/hook")
        with pytest.raises(SettingsError, match="not async"):
            owner.on_incident(asyncio.sleep)
