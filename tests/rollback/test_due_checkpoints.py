"""Which steps get a checkpoint, which are kept, and what `resume` makes of them."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from precision_plugin import Guard
from tests.helpers.kit import (
    adam,
    assert_same,
    batches,
    build,
    by_closure,
    by_own_loop,
    sgd,
    to_device,
)

SAVING = {"dtype": "bf16", "audit": False, "checkpoint_dir": "good", "checkpoint_every": 20}


def steps_saved():
    return [int(path.name.rpartition("-")[2]) for path in sorted(Path("good").iterdir())]


def train(data, lr=0.05, **settings):
    model = build()
    guard = Guard(model, sgd(model, lr), **SAVING | settings)
    for batch in data:
        guard.step(model, batch)
    guard.close()
    return model


@pytest.mark.parametrize(("steps", "saved"), [(19, []), (20, [20]), (21, [20]), (29, [20])])
def test_a_clean_end_writes_the_checkpoint_that_is_due(steps, saved):
    train(batches(steps))
    assert steps_saved() == saved
    if saved:
        model = build()
        assert Guard(model, sgd(model), **SAVING).resume() == 20
        assert_same(model, train(batches(20), checkpoint_dir=None))


def test_a_hard_batch_does_not_move_a_checkpoint_to_another_step():
    data = batches(65)
    for index in (19, 39, 40):
        data[index]["y"] += 4
    train(data, lr=0.005, keep_checkpoints=5)
    assert steps_saved() == [20, 40, 60]


@pytest.mark.parametrize(("keep", "saved"), [(1, [20]), (3, [12, 16, 20])])
def test_keep_checkpoints(keep, saved):
    train(batches(20), checkpoint_every=4, keep_checkpoints=keep)
    assert steps_saved() == saved


@pytest.mark.parametrize("step", [by_closure, by_own_loop])
@pytest.mark.parametrize("stop", [20, 27])
@pytest.mark.parametrize("draws", ["before the step", "after the step"])
def test_a_resumed_run_draws_the_same_data_from_the_global_generators(step, stop, draws):
    def draw():
        x = torch.randn(16, 4) * random.uniform(1, 2) + np.random.normal()
        return to_device({"x": x, "y": x[:, :2]})

    def run(folder, until):
        random.seed(0), np.random.seed(0)
        model, (fixed,) = build(dropout=0.2), batches(1)
        guard = Guard(model, adam(model), **SAVING | {"checkpoint_dir": folder})
        for _ in range(guard.resume() or 0, until):
            step(guard, model, draw() if draws == "before the step" else fixed)
            if draws == "after the step":
                draw()
        guard.close()
        return model

    run("broken", stop)
    assert_same(run("broken", 35), run("whole", 35))


@pytest.mark.parametrize(
    ("rates", "sign"),
    [
        ([0.05], None),
        ([0.01], "the lr of optimizer 0 is 0.01 there, and 0.05 here"),
        ([0.05, 0.05], "the folder holds checkpoints of 2 runs"),
    ],
)
def test_resume_says_when_a_checkpoint_may_be_another_runs(rates, sign, caplog):
    for rate in rates:
        train(batches(20), rate)
    caplog.clear()
    model = build()
    assert Guard(model, sgd(model, 0.05), **SAVING).resume() == 20
    assert [sign in message for message in caplog.messages] == ([True] if sign else [])
