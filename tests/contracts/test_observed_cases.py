"""Observed, each known failure ends as it does in stock, and the module at fault is named."""

import pytest
import torch

from precision_plugin.reporting.incidents import IncidentLog
from tests.contracts.test_failure_cases import each_case, set_up
from tests.helpers import entry_points, stock_runs
from tests.helpers.kit import to_device
from tests.helpers.programs import differences


def ending(case, train, **settings):
    model, optimizer = set_up(case)
    raised = None
    torch.manual_seed(0)
    try:
        train(model, optimizer, to_device(case.batches()), dtype=case.DTYPE, **settings)
    except Exception as error:
        raised = repr(error)
    states = [optimizer.state.get(weight, {}) for weight in model.parameters()]
    return raised, {"model": model.state_dict(), "optimizer": states, "rng": torch.get_rng_state()}


@pytest.fixture
def logs(monkeypatch):
    """Every log that is made. A run that raises returns no guard."""
    made, init = [], IncidentLog.__init__
    monkeypatch.setattr(IncidentLog, "__init__", lambda log: (made.append(log), init(log))[1])
    return made


def take_incidents(logs):
    found = [each for log in logs for each in log.incidents if each.action != "rescale"]
    logs.clear()
    return found


@each_case
@pytest.mark.parametrize("train", entry_points.ALL)
def test_it_ends_as_stock_and_names_what_a_protected_run_promotes_first(case, train, logs):
    stock_raised, stock = ending(case, stock_runs.OF[train])
    raised, ours = ending(case, train, observe=True)
    observed = take_incidents(logs)
    assert raised == stock_raised
    assert differences(ours, stock) == []
    assert all(each.observed for each in observed)
    assert "failure" not in [each.action for each in observed]

    ending(case, train)
    first, *_ = protected = take_incidents(logs)
    assert observed
    assert observed[0].action == first.action
    if first.action == "promote":
        at_once = {x.module for x in protected if (x.step, x.action) == (first.step, "promote")}
        assert at_once <= {each.module for each in observed}
