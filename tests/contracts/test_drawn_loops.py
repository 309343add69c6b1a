"""A healthy run is that entry point's stock run, bit for bit, whatever the loop.

To search further than the seeded examples: `pytest --hypothesis-profile search`.
"""

from dataclasses import replace

import pytest
from hypothesis import assume, given, settings

from tests.helpers import beside_stock
from tests.helpers.programs import (
    TRAITS,
    Loop,
    Program,
    assert_as_stock,
    assert_same_ending,
    differences,
    loops,
)

pytestmark = [
    pytest.mark.parametrize("train", beside_stock.ALL),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
]


@settings(max_examples=settings().max_examples * 2 // 5)
@given(loop=loops)
def test_a_drawn_loop_is_stocks(train, loop):
    assume(beside_stock.stock_can_run(train, loop))
    stock, ours = train(Program(loop), False), train(Program(loop), True)
    assume(not ours.was_inexact)
    assert_same_ending(loop, ours, stock)


@settings(max_examples=settings().max_examples // 5)
@given(loop=loops)
def test_a_drawn_loop_that_is_observed_is_stocks(train, loop):
    assume(beside_stock.stock_can_run(train, loop))
    loop = replace(loop, observe=True)
    stock, ours = train(Program(loop), False), train(Program(loop), True)
    assert differences(ours.compared, stock.compared) == []


def test_a_run_that_overflows_its_scale_is_stocks_and_runs_each_batch_once(train):
    loop = Loop(
        steps=30,
        clip=0.3,
        optimizer="adamw",
        scheduler="warm-up",
        scale_power=20,
        growth_interval=3,
        traits=("BatchNorm", "Dropout", "CarriedOutside", "Metrics"),
    )
    ours, stock = assert_as_stock(train, loop)
    assert 5 <= stock.overflows() <= 15
    assert ours.compared["calls"] == {"forward": 30, "criterion": 30}
    assert ours.replayed_steps == []


def test_the_comparison_passes_stock_itself_and_tells_one_dtype_from_another(train):
    def run(dtype):
        return train(Program(Loop(dtype, steps=14, traits=tuple(TRAITS))), False).compared

    fp16 = run("fp16")
    assert differences(run("fp16"), fp16) == []
    assert all(each.isfinite().all() for each in fp16["weights and buffers"].values())
    assert any(found.startswith("weights") for found in differences(run("fp32"), fp16))
