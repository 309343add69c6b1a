"""The rounding behind compensated weights, and the kernel for Adam."""

import math
from functools import partial

import pytest
import torch

from precision_plugin.numerics.compensation import adam, adam_cpu, rounding
from tests.helpers.compensated import Steady, assert_identical, everything
from tests.helpers.kit import DEVICE

LARGE = ((300, 256), (256,), (1,), ())
"""Enough weights for the kernel."""

needs_kernel = pytest.mark.skipif(
    DEVICE != "cpu" or not adam.kernel_for(torch.device("cpu")), reason="needs a C compiler"
)


def rounded(wide, dither=0x8000):
    weight, remainder = wide.bfloat16(), wide.to(torch.int8)
    rounding.round_weight(wide.clone(), weight, remainder, dither)
    return weight, remainder


def test_a_weight_is_the_nearest_bf16_and_keeps_16_significant_bits():
    wide = torch.randn(10_000) * torch.logspace(-20, 20, 10_000)
    weight, remainder = rounded(wide)
    torch.testing.assert_close(rounding.widen_weight(weight, remainder), wide, rtol=2**-16, atol=0)
    assert (weight != wide.bfloat16()).float().mean() < 0.01  # the ties


@pytest.mark.parametrize("dither", [0, 0xFFFF])
def test_nothing_that_is_not_finite_is_hidden(dither):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    wide = torch.cat([nans, torch.tensor([math.inf, -math.inf, 0.0])])
    rounding.round_state(wide.clone(), state := torch.ones(6, dtype=torch.bfloat16), dither)
    for narrow in (state, rounded(wide, dither)[0]):
        torch.testing.assert_close(narrow.float(), wide, equal_nan=True)


def test_a_weight_that_was_pruned_since_the_last_step_is_zero():
    weight, remainder = torch.tensor([0.0, -0.0]).bfloat16(), torch.tensor([-5, -5]).char()
    assert rounding.widen_weight(weight, remainder).tolist() == [0, 0]


def test_the_second_moment_decays():
    state = torch.linspace(1, 2, 64).bfloat16()
    expected = state.float() * 0.999**1000
    for step in range(1000):
        rounding.round_state(state.float() * 0.999, state, rounding.dither_at(step))
    torch.testing.assert_close(state.float(), expected, rtol=0.03, atol=0)


def test_updates_below_even_the_remainder_add_up():
    weight, remainder = rounded(torch.ones(1))
    for step in range(1000):
        wide = rounding.widen_weight(weight, remainder) + 2**-20
        rounding.round_weight(wide, weight, remainder, rounding.dither_at(step))
    assert rounding.widen_weight(weight, remainder) - 1 == pytest.approx(1000 * 2**-20, rel=0.1)


@needs_kernel
@pytest.mark.parametrize("threads", [1, 3])
def test_the_c_kernel_gives_the_bits_of_the_formula(threads, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sqrt", lambda x: torch.sqrt(x.double()).float())  # exact
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensors = [torch.randn(2**20 + 1).bfloat16() for _ in range(4)]
    tensors.insert(1, torch.randint(-128, 128, [2**20 + 1], dtype=torch.int8))
    tensors[0][:9], tensors[2][9], tensors[2][10] = 0, math.nan, math.inf
    tensors[4].abs_()
    expected, factors = [each.clone() for each in tensors], torch.rand(1, adam_cpu.ROW)
    factors[0, 8] = 54321
    adam.update(*expected, factors[0])
    adam.kernel_for(torch.device("cpu"))([tensors], factors)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0, equal_nan=True)


@needs_kernel
@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.AdamW, lr=1e-4, weight_decay=3),
        partial(torch.optim.AdamW, lr=torch.tensor(1e-4), fused=True, maximize=True),
        partial(torch.optim.Adam, lr=1e-4, weight_decay=3, betas=(0.8, 0.9), eps=0.1),
        partial(torch.optim.Adam, lr=1e-4, amsgrad=True),
    ],
)
def test_the_kernel_steps_as_the_optimizer_does(make, monkeypatch):
    fast = Steady(make, LARGE).run(8)
    monkeypatch.setattr(adam, "kernel_for", lambda _: None)
    slow = Steady(make, LARGE).run(8)
    assert (fast.movement() - slow.movement()).norm() < 1e-3 * slow.movement().norm()
    assert [each["step"] for each in fast.optimizer.state.values()] == [8] * len(LARGE)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's kernel is Triton's")
def test_without_a_compiler_it_says_so_and_trains(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(adam, "kernel_for", adam.kernel_for.__wrapped__)
    assert Steady(partial(torch.optim.AdamW, lr=2e-5), LARGE).run(3).movement().any()
    assert caplog.text.count("takes a slower path") == 1


@pytest.mark.parametrize("make", [torch.optim.NAdam, partial(torch.optim.SGD, momentum=0.9)])
def test_the_size_of_the_pieces_changes_nothing(make, monkeypatch):
    whole = Steady(make).run(4)
    monkeypatch.setattr("precision_plugin.numerics.compensation.compensator._SMALLEST_PIECE", 320)
    sliced = Steady(make).run(4)
    assert_identical(*(everything(run.model, run.optimizer) for run in (whole, sliced)))
