"""CUDA graphs, and weights that come to the GPU only while they are used."""

import pytest
import torch
from accelerate import cpu_offload

from precision_plugin import Guard, protect
from tests.helpers.kit import (
    LOUD,
    Predictor,
    actions,
    assert_same,
    batches,
    build,
    by_closure,
    by_own_loop,
    sgd,
    train_stock,
)


def graphed(model):
    torch.compiler.reset()
    return torch.compile(model, mode="reduce-overhead")


@pytest.mark.not_simulated("CUDA graphs")
@pytest.mark.parametrize("step", [by_closure, by_own_loop])
def test_101_steps_under_reduce_overhead_have_the_bits_of_stock(step):
    """The last of them is audited, eagerly, between two replays of the graph."""
    stock = build(dropout=0.1)
    train_stock(graphed(stock), sgd(stock), batches(102), torch.bfloat16)
    model = build(dropout=0.1)
    compiled = graphed(model)
    guard = Guard(compiled, sgd(model), dtype="bf16")
    losses = [step(guard, compiled, batch).loss for batch in batches(102)]
    assert actions(guard) == []
    assert losses[-1] < losses[0]
    assert_same(model, stock)


@pytest.mark.not_simulated("CUDA graphs")
@pytest.mark.parametrize("step", [by_closure, by_own_loop])
def test_faults_are_healed_under_reduce_overhead(step):
    model = build()
    compiled = graphed(model)
    guard = Guard(compiled, sgd(model), dtype="fp16", init_scale=16, snapshot_every=None)
    for index, batch in enumerate(batches(12, bad=[4])):
        if index == 7:
            model.hot.weight.data.mul_(LOUD).clamp_(-6e4, 6e4)
        assert step(guard, compiled, batch).applied == (index != 4)
    assert guard.promoted == ["hot"]


@pytest.mark.parametrize("exclude", [[], ["hot"]], ids=str)
@torch.no_grad()
def test_a_model_with_offloaded_weights_is_served(exclude):
    x = batches(1)[0]["x"]
    exact = build(Predictor, gain=LOUD)(x)
    model = cpu_offload(build(Predictor, gain=LOUD).half().cpu(), torch.device("cuda", 0))
    assert not model(x.half()).isfinite().all()
    protect(model, exclude=exclude)
    torch.testing.assert_close(model(x.half()).float(), exact, atol=0.02, rtol=0)
