"""Each known failure ends as well as a healthy fp32 run, with the right module blamed.

With `observe=True` it ends as it does in stock, and the same module is named.
"""

import functools
import gc
import math
import pkgutil
import weakref
from importlib import import_module

import pytest
import torch

from precision_plugin.reporting.incidents import IncidentLog
from tests import cases
from tests.helpers import entry_points, stock_runs
from tests.helpers.kit import DEVICE, to_device, train_stock
from tests.helpers.programs import differences

CASES = [import_module(f"tests.cases.{each.name}") for each in pkgutil.iter_modules(cases.__path__)]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
STEPS_TO_FLOOR = 17
STOCK_ERRORS = (
    "without overflow",
    "Attempting to unscale FP16",
    "should be between 0 and 1",
    "expected scalar type",
    "source and destination dtypes match",
    "to have same dtypes",
    "unsupported ScalarType BFloat16",
    "corners out of order",
)
ANOTHER_FAULT_IN_STOCK = {
    # Stock Fabric rounds the inputs to half, before any module has them.
    ("fabric", "forecast_level_rounding"),
    ("fabric", "sequence_ratio_rounding"),
    ("fabric", "timestep_rounding"),
    # Stock has the backward of manual optimisation under autocast, where the dtypes do match.
    ("manual", "custom_backward_mixed"),
}

OBSERVED = entry_points.ALL if DEVICE == "cpu" else [entry_points.closure, entry_points.automatic]
"""The simulated device is slow, and the entry points differ in nothing that concerns it."""

each_case = pytest.mark.parametrize("case", CASES, ids=lambda c: c.__name__.rpartition(".")[2])


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def set_up(case):
    model = case.build().to(DEVICE)
    return model, case.optimizer(trainable(model))


def score(case, trained):
    """Score the weights in a new model, as whoever loads the checkpoint would."""
    model = case.build().float()
    model.load_state_dict(trained.state_dict())
    return case.score(model)


@functools.cache
def pass_mark(case):
    """The healthy fp32 score, and a margin that is at most half of what that run learned."""
    model = getattr(case, "healthy_build", case.build)().float().to(DEVICE)
    optimizer = getattr(case, "healthy_optimizer", case.optimizer)(trainable(model))
    # A fault in the backward passes for an overflow of the scale until that is at its floor.
    lost = STEPS_TO_FLOOR if (case.KIND, case.DTYPE) == ("backward_only", "fp16") else 0
    train_stock(model, optimizer, to_device(getattr(case, "clean_batches", case.batches)()[lost:]))
    healthy = case.score(model.cpu())
    learned = case.score(case.build()) - healthy
    return healthy + min(max(healthy, learned / 20), learned / 2)


def shows_here(case):
    return DEVICE == "cpu" or case.FAILS_UNDER_CUDA_AUTOCAST


def inside(name, parent):
    return parent == "" or f"{name}.".startswith(f"{parent}.")


@each_case
@pytest.mark.parametrize("train", entry_points.ALL)
def test_recovers(case, train):
    model, optimizer = set_up(case)
    linears = {m: name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    ran_in = {name: set() for name in linears.values()}
    for linear in linears:
        linear.register_forward_hook(lambda m, _, out: ran_in[linears[m]].add(out.dtype))

    guard = train(model, optimizer, to_device(case.batches()), dtype=case.DTYPE)

    promoted = entry_points.promoted(guard)
    assert score(case, model) <= pass_mark(case)
    if case.KIND in ("bad_batch", "divergence", "model_bug"):
        assert promoted == []
    elif case.CULPRIT is not None and shows_here(case):
        assert any(inside(name, case.CULPRIT) for name in promoted)
        assert "" not in promoted or case.CULPRIT == ""
    for name, dtypes in ran_in.items():
        assert DTYPES[case.DTYPE] in dtypes or any(inside(name, each) for each in promoted)


@each_case
def test_stock_amp_does_not(case):
    if not shows_here(case):
        pytest.skip("CUDA runs the op at fault in fp32")
    model, optimizer = set_up(case)
    try:
        train_stock(model, optimizer, to_device(case.batches()), DTYPES[case.DTYPE], 2.0**16)
        result = score(case, model)
    except Exception as error:
        if not any(known in str(error) for known in STOCK_ERRORS):
            raise
        result = math.nan
    assert not result <= pass_mark(case)


@each_case
@pytest.mark.parametrize("train", [entry_points.closure, entry_points.own_loop])
def test_nothing_keeps_the_model_alive(case, train):
    """A hook left on a graph makes a cycle through C++, which Python never collects."""
    model, optimizer = set_up(case)
    train(model, optimizer, to_device(case.batches()), dtype=case.DTYPE)
    held = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model, optimizer
    gc.collect()
    assert not any(each() is not None for each in held)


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


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("train", OBSERVED)
def test_observed_it_ends_as_stock_and_names_what_would_be_promoted(case, train, logs):
    stock_raised, stock = ending(case, stock_runs.OF[train])
    raised, ours = ending(case, train, observe=True)
    observed = take_incidents(logs)
    assert raised == stock_raised
    assert differences(ours, stock) == []
    assert all(each.observed for each in observed)
    assert "failure" not in [each.action for each in observed]
    name = case.__name__.rpartition(".")[2]
    if not shows_here(case) or (train.__name__, name) in ANOTHER_FAULT_IN_STOCK:
        return

    ending(case, train)
    first, *_ = protected = take_incidents(logs)
    assert observed
    assert observed[0].action == first.action
    if first.action == "promote":
        at_once = {x.module for x in protected if (x.step, x.action) == (first.step, "promote")}
        assert at_once <= {each.module for each in observed}
