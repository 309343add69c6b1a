"""What an audit takes for a module's largest value, and for underflow."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.auditing.driver import BF16, FP16, Audited
from tests.helpers.kit import DEVICE, Apply, build

HIDDEN = torch.ones(16, 16, dtype=torch.bool, device=DEVICE).triu(1)
GIVEN = {dtype: (HIDDEN * -1e4).to(dtype) for dtype in (FP16, BF16)}


def least(x):
    return torch.finfo(x.dtype).min


MASKS = {
    "fill": lambda x: x.masked_fill(HIDDEN, least(x)),
    "infinity": lambda x: x.masked_fill(HIDDEN, -math.inf),
    "in place": lambda x: x.clone().masked_fill_(HIDDEN, -12345).div_(0.7),
    "where": lambda x: torch.where(HIDDEN, x.new_tensor(least(x)), x) / 8,
    "product": lambda x: x + HIDDEN.to(x.dtype) * -1e4,
    "subtracted": lambda x: x - 1e4 * HIDDEN.to(x.dtype),
    "cast": lambda x: x + (HIDDEN * least(x)).to(x.dtype),
    "cast with the scores": lambda x: (x.float() + HIDDEN * -1e4).to(x.dtype),
    "in fp32": lambda x: x + HIDDEN * -1e9,
    "given": lambda x: x + GIVEN[x.dtype],
    "twice": lambda x: (x + GIVEN[x.dtype] + GIVEN[x.dtype].flip(0) * HIDDEN) * 0.5,
    "full": lambda x: x + torch.full_like(x, least(x)).triu(1),
    "baddbmm": lambda x: torch.baddbmm(GIVEN[x.dtype], x[None], x.T[None])[0],
    "moved": lambda x: torch.cat([x + GIVEN[x.dtype]] * 2)[:16] - x.amax(),
}


def measured(function, dtype, **options):
    return Audited(build(middle=Apply(function)), dtype=dtype, **options).measurement


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_no_peak(mask, dtype):
    peaks = measured(lambda x: MASKS[mask](x).softmax(-1), dtype).peaks
    assert 0 < max(peak.size for peak in peaks.values()) < 50


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_hides_no_product(mask, dtype):
    def attend(x):
        scores = (x * 0 + 30) @ (x * 0 + 30).T
        return x + MASKS[mask](scores / 14400).softmax(-1)

    peak = measured(attend, dtype).peaks["middle"]
    assert (peak.size, peak.op) == (pytest.approx(14400, rel=0.01), "mm")


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_an_activation_that_is_only_negative_is_a_peak(dtype):
    peaks = measured(lambda x: x.relu().clamp(max=0.5) * -48_000, dtype).peaks
    assert peaks["middle"].size == pytest.approx(24_000, rel=0.01)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_what_only_saturates_is_no_peak(dtype):
    def gelu(x):
        x = 30 * x / x.detach().abs().max()
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))

    def gated(x):
        x = 27_000 * (x / x.detach().abs().max())
        return x.sigmoid() * x.float()

    assert measured(gelu, dtype).peaks["middle"].size < 100
    assert measured(gated, dtype).peaks["middle"].size > 26_000


def test_a_module_in_fp32_has_no_peak():
    model = build(gain=1e4)
    assert Audited(model).measurement.peaks["hot"].size > 1e4
    assert "hot" not in Audited(model, exclude=["hot"]).measurement.peaks


def test_a_residual_stream_counts_where_it_would_be_served_in_half():
    stream = torch.full((16, 16), 123_456.0, device=DEVICE)
    assert measured(lambda x: stream + x, BF16).peaks["middle"].size > 1e5
    assert "middle" not in measured(lambda x: stream + x, FP16).peaks


def test_the_loss_scale_is_no_peak():
    peaks = [Audited(build(), scale=scale).measurement.peaks for scale in (1, 2**14)]
    assert peaks[0] == peaks[1]


def test_underflow_follows_the_loss_scale():
    class Faint(nn.Sequential):
        def forward(self, batch):
            return 1e-6 * F.mse_loss(super().forward(batch["x"]), batch["y"])

    def share(dtype, scale):
        model = build(Faint, nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
        lost, total = Audited(model, dtype=dtype, scale=scale).measurement.underflow
        return lost / total

    assert share(FP16, 1) > 0.3
    assert share(FP16, 2**16) < 0.001
    assert share(BF16, 1) == 0
    assert Audited(build(), backward=False).measurement.underflow is None
