"""The audit beside CUDA's fused kernels: it changes no bit, and its shadows are right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from precision_plugin import Guard
from tests.auditing.test_shadows import shadow_of, watched
from tests.contracts.test_cuda_stand_ins import NumpyGain
from tests.helpers.kit import Apply, actions, assert_same, build, one_step, only, sgd, train_stock

pytestmark = pytest.mark.not_simulated("fused attention or cuDNN")

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
BACK_ENDS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]
LENGTH = 50
"""It is no multiple of 32, and is short enough that each backward adds in one order."""


class Attention(nn.Module):
    def __init__(self, back_end, queries=LENGTH, **options):
        super().__init__()
        self.qkv, self.out = nn.Linear(128, 384), nn.Linear(64, 64)
        self.back_end, self.queries, self.options = getattr(SDPBackend, back_end), queries, options

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(self.back_end):
            y = F.scaled_dot_product_attention(q[:, :, -self.queries :], k, v, **self.options)
        return (self.out(y) - 1).float().square().mean()


def assert_as_stock(make, data, dtype):
    model = make()
    stock = train_stock(model, sgd(model), data, DTYPES[dtype])
    model = make()
    guard = Guard(model, sgd(model), dtype=dtype, init_scale=256)
    for batch in data:
        guard.step(model, batch)
    assert actions(guard) == []
    assert_same(model, stock)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_audited_attention_has_the_bits_of_stock(back_end, dtype, dropout):
    data = torch.randn(3, 4, LENGTH, 128, device="cuda")
    options = {"is_causal": True, "dropout_p": dropout}
    assert_as_stock(lambda: build(Attention, back_end, **options), data, dtype)


@pytest.mark.parametrize("back_end", BACK_ENDS[:2])
def test_a_mask_from_the_lower_right_is_no_fault(back_end):
    data = torch.randn(3, 4, LENGTH, 128, device="cuda")
    mask = causal_lower_right(20, LENGTH)
    assert_as_stock(lambda: build(Attention, back_end, 20, attn_mask=mask), data, "bf16")


class Convolutions(nn.Sequential):
    def __init__(self):
        stages = ([nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU()] for _ in range(3))
        super().__init__(*(layer for stage in stages for layer in stage))

    def forward(self, x):
        return (super().forward(x) - 1).float().square().mean()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_audited_convolutions_have_the_bits_of_stock_under_benchmark(dtype, layout):
    data = [each.to(memory_format=layout) for each in torch.randn(3, 8, 32, 40, 40, device="cuda")]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
        assert_as_stock(lambda: build(Convolutions).to(memory_format=layout), data, dtype)


@pytest.mark.parametrize(
    ("back_end", "queries", "options"),
    [
        *((each, LENGTH, {"is_causal": True}) for each in BACK_ENDS),
        *((each, 20, {"attn_mask": causal_lower_right(20, LENGTH)}) for each in BACK_ENDS[:2]),
        *((each, 20, {"is_causal": True}) for each in BACK_ENDS[1:3]),
    ],
)
def test_the_shadows_of_each_back_end_equal_a_run_in_fp32(back_end, queries, options):
    def run(back_end, x):
        with sdpa_kernel(getattr(SDPBackend, back_end)):
            y = F.scaled_dot_product_attention(x[0, :, :, -queries:], x[1], x[2], **options)
        return y, torch.autograd.grad(y.sin().sum(), source)[0]

    source = torch.randn(3, 2, 2, LENGTH, 64, device="cuda", requires_grad=True)
    with watched() as shadow:
        shadows = [shadow_of(shadow, each) for each in run(back_end, source.bfloat16())]
    torch.testing.assert_close(shadows, [*run("EFFICIENT_ATTENTION", source)], atol=1e-4, rtol=1e-4)


def test_the_padding_of_a_logsumexp_is_not_blamed_for_a_fault_in_an_unseen_kernel():
    model = build(Attention, "EFFICIENT_ATTENTION")
    model.out = nn.Sequential(model.out, Apply(lambda x: NumpyGain.apply(x, 1, 1e12)))
    guard, result = one_step(
        model, torch.randn(4, LENGTH, 128, device="cuda"), audit=False, min_scale=16
    )
    assert (result.applied, guard.promoted) == (True, ["out.1"])
    assert "attention" not in only(guard, "promote").message
