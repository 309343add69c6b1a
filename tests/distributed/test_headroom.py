"""Growth that only one rank's data brings out has both audit sooner, and warn together."""

import pytest
import torch.distributed as dist

from precision_plugin import protect
from tests.helpers import engines, jobs
from tests.helpers.growing import FP16, exponential, forecasts, growing, with_gains
from tests.helpers.jobs import closure, ddp, fsdp, manual, one_line, own_loop
from tests.helpers.kit import Compiler, actions


def data():
    return exponential(150, 140) if dist.get_rank() == 1 else with_gains([100] * 140)


def ending(guard):
    warnings = [(each.step, each.module.removeprefix("model.")) for each in forecasts(guard)]
    return actions(guard), warnings, guard._run.metrics()["precision/headroom"]


def compiled(model):
    return ddp(Compiler("in place")(model))


def train(loop, wrap):
    return ending(loop(growing(), wrap, jobs.momentum, data(), 1, FP16 | {"clip": None}))


def train_under_deepspeed(stage):
    mode = {"fp16": {"enabled": True, "initial_scale_power": 4}}
    engine = engines.make_engine(engines.config_of(stage, mode), growing())
    guard = protect(engine)
    engines.feed(engine, data())
    return ending(guard)


def assert_warned_together(first, second):
    assert first == second
    done, ((step, module),), headroom = first
    assert (done, module) == (["warning"], "hot")
    assert 100 < step < 140
    assert 1 < headroom < 12


@pytest.mark.parametrize(
    ("loop", "wrap"),
    [(closure, ddp), (own_loop, fsdp), (one_line, ddp), (manual, ddp), (own_loop, compiled)],
)
def test_growth_on_one_rank(pair, loop, wrap):
    assert_warned_together(*pair(train, loop, wrap))


def test_under_deepspeed(pair):
    assert_warned_together(*pair(train_under_deepspeed, 2))
