"""The compensated Adam kernel, which on a GPU is compiled when it is first used."""

import pytest
import torch

from precision_plugin.numerics.compensation import adam
from tests.helpers.compensated import Steady, assert_identical, everything

pytestmark = pytest.mark.not_simulated("Triton")

SHAPES = ((4097, 4099), (3, 5), (1,))
"""A smaller model would not be given the kernel."""


def fused_adamw(weights):
    return torch.optim.AdamW(weights, 2e-5, fused=True)


def test_it_moves_the_weights_as_fused_adamw_moves_fp32_masters(monkeypatch):
    """A compensated weight has 24 bits, so at 1/8 it is rounded to a fifth of this step's size.

    That leaves slices 2.2% off after eight steps. The kernel may add nothing to it, and no bias.
    """

    def movement(**settings):
        return Steady(fused_adamw, SHAPES, **settings).run(8).movement().double()

    exact, by_kernel = movement(master_weights=True), movement()
    assert adam.kernel_for.cache_info().currsize
    assert adam.kernel_for(torch.device("cuda", 0)) is not None
    monkeypatch.setattr(adam, "kernel_for", lambda _: None)
    error, of_slices = ((each - exact).norm() / exact.norm() for each in (by_kernel, movement()))
    print(
        f"Measured: after 8 steps, the movement is {error:.2%} off, and in slices {of_slices:.2%}"
    )
    assert error < 1.02 * of_slices < 0.025
    assert (by_kernel @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.002)


def test_a_nan_gradient_changes_nothing():
    run = Steady(fused_adamw, SHAPES).run(2)
    before = everything(run.model, run.optimizer)
    slopes = [trend.float() for trend in run.trends]
    slopes[0][-1, -1] = torch.nan
    assert not run.guard.step(run.loss, slopes).applied
    assert_identical(everything(run.model, run.optimizer), before)
