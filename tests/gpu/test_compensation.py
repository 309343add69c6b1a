"""The compensated Adam kernel, which on a GPU is compiled when it is first used."""

import pytest
import torch

from precision_plugin.numerics.compensation.adam import kernel_for
from tests.helpers.compensated import Steady, assert_identical, everything

pytestmark = pytest.mark.not_simulated("Triton")

SHAPES = ((4097, 4099), (3, 5), (1,))
"""A smaller model would not be given the kernel."""


def fused_adamw(weights):
    return torch.optim.AdamW(weights, 2e-5, fused=True)


def test_it_moves_the_weights_as_fused_adamw_moves_fp32_masters():
    ours = Steady(fused_adamw, SHAPES).run(8).movement()
    assert kernel_for.cache_info().currsize
    assert kernel_for(torch.device("cuda", 0)) is not None
    exact = Steady(fused_adamw, SHAPES, master_weights=True).run(8).movement()
    error = (ours - exact).norm() / exact.norm()
    print(f"Measured: after 8 steps, the weights' movement is {error:.2%} off")
    assert error < 0.02


def test_a_nan_gradient_changes_nothing():
    run = Steady(fused_adamw, SHAPES).run(2)
    before = everything(run.model, run.optimizer)
    slopes = [trend.float() for trend in run.trends]
    slopes[0][-1, -1] = torch.nan
    assert not run.guard.step(run.loss, slopes).applied
    assert_identical(everything(run.model, run.optimizer), before)
