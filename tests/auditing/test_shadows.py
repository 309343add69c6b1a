"""A shadow is what fp32 would have computed, within a budget."""

import math
from contextlib import closing, contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import audit
from precision_plugin.auditing import attention, op_kinds
from precision_plugin.auditing.distance import Readings, relative_error
from precision_plugin.auditing.fused_rnn import shadow_rnn_backward
from precision_plugin.auditing.quick_products import QuickHalfProducts
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.auditing.shadows import restart_if_overwritten
from precision_plugin.base.model import ModelTree
from tests.auditing.driver import BF16, FP16, Audited, assert_identical, unwatched
from tests.helpers.kit import DEVICE, Apply, batches, build, rms_norm


@contextmanager
def watched(budget=None, kind=ShadowPass):
    with closing(kind(ModelTree(nn.Identity()), BF16, budget)) as shadow, shadow.watching():
        yield shadow


def shadow_of(shadow, tensor):
    with shadow.aside("test"):
        shadow.shadows.current(tensor)
        return shadow.shadows.read(tensor).clone()


def edits(x):
    y = x.clone()
    y[:, 1].mul_(3).t().add_(x[:, 0].t())
    return y.index_add_(0, torch.tensor([0, 0], device=x.device), x)


def ones(x, *shape):
    return x.new_ones(shape)


def normalised(x):
    return F.batch_norm(x, x.new_zeros(4), ones(x, 4), training=True)


FUNCTIONS = {
    "products": lambda x: torch.baddbmm(x[0], x[0], x[1]) @ x[0, 0, 0],
    "pointwise": lambda x: F.gelu(x) + F.silu(x) * x.tanh() - F.softplus(1 - x) / F.elu(x).exp(),
    "in place": lambda x: edits(x.flatten(2)),
    "moves": lambda x: F.pad(torch.cat([x, x.flip(0)]).roll(1).tril(), (1, 1))[[0, 2]],
    "reductions": lambda x: x.cumsum(1).var(2) + x.logsumexp(2) + x.norm(dim=2) + x.mean(),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(1),
    "norms": lambda x: F.group_norm(F.layer_norm(x, (8,)), 2) + F.rms_norm(x, (8,), eps=1e-6),
    "batch norm": normalised,
    "convolution": lambda x: F.avg_pool2d(F.conv2d(x, x[:, :, :3, :3]), 2),
    "resampling": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "losses": lambda x: (
        F.cross_entropy(x[0, 0], torch.arange(8, device=x.device))
        + F.mse_loss(x[0], x[1])
        + F.binary_cross_entropy_with_logits(x[0], x[1].sigmoid())
    ),
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
    "grouped heads": lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:], attn_mask=x.detach()[0, 0], enable_gqa=True
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_shadows_equal_a_run_in_fp32(name, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 80)
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 3)

    def run(x):
        output = FUNCTIONS[name](x)
        return output, torch.autograd.grad(output.sin().sum(), x)[0]

    x = torch.randn(2, 4, 8, 8, device=DEVICE, requires_grad=True)
    with watched() as shadow:
        real = run(x.bfloat16())
        shadows = [shadow_of(shadow, each) for each in real]
    torch.testing.assert_close(shadows, list(run(x)), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(real[0].float(), shadows[0], atol=1e-4, rtol=1e-4)


def test_every_listed_op_exists():
    assert [name for name in op_kinds._KINDS if not has_op(name)] == []


def has_op(name):
    return hasattr(torch.ops.aten, name) or hasattr(torch.ops.aten, f"{name}_")


def test_attention_with_its_own_dropout_is_compared_without():
    exact = {name: torch.randn(1, 2, 8, 8) * 5 for name in ("query", "key", "value")}
    real = {name: each.bfloat16() for name, each in exact.items()}
    shadows = {id(real[name]): exact[name] for name in real}
    dropped = torch.randn(1, 2, 8, 8).bfloat16()
    named = real | {"dropout_p": 0.5}
    (shadow,) = attention.shadow_attention(named, (dropped,), lambda each: shadows[id(each)])
    rounded = F.scaled_dot_product_attention(*(each.float() for each in real.values()))
    expected = F.scaled_dot_product_attention(*exact.values()) - rounded
    torch.testing.assert_close(shadow - dropped, expected, atol=1e-3, rtol=0)


def test_gradients_that_vanish_in_a_fused_rnn_are_in_its_shadow():
    def backward(grad_output, reserve, **_):
        """As cuDNN's: linear, in fp16, with the weights' gradients in one buffer."""
        reserve.zero_()
        return grad_output / 4, None, None, list((grad_output.repeat(2) * 3).chunk(2))

    exact, reserve = torch.linspace(1, 2, 8) * 1e-9, torch.ones(1)
    named = {"grad_output": exact.half(), "grad_hy": None, "grad_cy": None, "reserve": reserve}
    shadows = shadow_rnn_backward(backward, named | {"output": exact.half()}, lambda _: exact)
    expected = [exact / 4, None, None, exact.repeat(2) * 3]
    torch.testing.assert_close(shadows, expected, atol=0, rtol=2e-3)
    assert (named["grad_output"].any(), reserve.item()) == (False, 1)


def overwrite_unseen(tensor):
    """As a Triton kernel does."""
    with torch._C._DisableTorchDispatch():
        tensor.data.fill_(7)


@pytest.mark.parametrize("size", [100, 2048, 2049])
def test_a_write_that_bypasses_the_dispatcher(size):
    with watched() as shadow:
        x = torch.randn(size, device=DEVICE).bfloat16()
        overwrite_unseen(x)
        assert shadow_of(shadow, x * 2).unique().tolist() == [14]


def test_such_a_write_is_noticed_without_a_host_read():
    source = torch.randn(3000, device=DEVICE)
    with watched() as shadow:
        x = source.bfloat16()
        found = shadow.shadows.find(x)
    restart_if_overwritten(found, x)
    assert_identical(found.values, source)
    overwrite_unseen(x)
    restart_if_overwritten(found, x)
    assert found.values.unique().tolist() == [7]


def test_the_cast_of_a_weight_costs_nothing_until_the_weight_changes_or_is_freed():
    weights = [nn.Parameter(torch.randn(100, device=DEVICE)) for _ in range(3)]
    before = [weight.detach().clone() for weight in weights]
    with watched() as shadow, torch.no_grad():
        changed, freed, edited = (weight.bfloat16() for weight in weights)
        assert shadow.shadows.used == 0
        assert_identical(shadow_of(shadow, changed), before[0])
        weights[0].add_(1)
        weights[1].untyped_storage().resize_(0)
        edited.add_(1)
        assert_identical(shadow_of(shadow, changed), changed.float())
        assert_identical(shadow_of(shadow, freed), freed.float())
        assert_identical(shadow_of(shadow, edited), before[2] + 1)
    assert_identical(weights[2].detach(), before[2])


def test_a_flat_buffer_is_never_widened():
    flat = torch.zeros(2**22, dtype=BF16, device=DEVICE)
    table = nn.Embedding(2**18, 16, dtype=BF16, device=DEVICE)
    with watched() as shadow:
        flat[:100].copy_(torch.randn(100, device=DEVICE))
        flat.div_(2)
        table(torch.arange(4, device=DEVICE))
    assert (shadow.shadows.peak, shadow.measurement().skipped_ops) == (0, {})


def test_a_fault_is_found_within_a_small_budget():
    def model():
        layers = [nn.Linear(16, 16) for _ in range(20)]
        return build(gain=3000, middle=nn.Sequential(Apply(rms_norm), *layers))

    assert Audited(model()).measurement.peak_bytes > 20000
    audited = Audited(model(), budget=8000)
    assert (audited.promoted, audited.measurement.peak_bytes <= 8000) == (["middle.0"], True)


def test_with_no_room_at_all_the_step_still_runs():
    audited = Audited(build(), budget=0)
    assert_identical(audited.loss, unwatched(build()))
    assert audited.measurement.skipped_ops["addmm.default"] == "over the budget"


def test_a_real_op_that_runs_out_of_memory_gets_the_room_of_the_shadows():
    class Crowded(ShadowPass):
        def run_real(self, func, args, kwargs):
            if func is torch.ops.aten.exp.default and (self.shadows.used or args[0].ndim == 2):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().run_real(func, args, kwargs)

    source = torch.randn(100, device=DEVICE)
    with watched(kind=Crowded):
        result = source.bfloat16().exp()
        with pytest.raises(torch.OutOfMemoryError):
            source.view(10, 10).bfloat16().exp()
    assert_identical(result, source.bfloat16().exp())


def test_figures_are_read_once_and_not_for_each_op(monkeypatch):
    reads, read = [], Readings.read
    monkeypatch.setattr(Readings, "read", lambda self: (reads.append(1), read(self))[1])
    assert len(Audited(build()).measurement.handovers) > 5
    assert len(reads) == 1


@pytest.mark.parametrize("is_gradient", [False, True])
def test_each_comparison_has_its_own_figures_though_many_are_made_at_once(is_gradient):
    readings, expected = Readings(), {}
    for number, shape in enumerate([(), (16,), (8, 16), (2, 4, 512), (3, 4096)] * 30):
        exact = torch.rand(shape, device=DEVICE) + 1
        real = exact * (1 + number / 100)
        expected[readings.add_comparison(real, exact, is_gradient)] = number / 100
        readings.add([real.sum()])
        real.zero_(), exact.fill_(math.nan)
    values = readings.read()
    errors = {index: relative_error(values[index : index + 4]) for index in expected}
    assert errors == pytest.approx(expected, abs=1e-6)


def test_an_overflow_or_a_blank_row_spoils_only_its_own_comparison():
    exact, readings = torch.ones(64, 16, device=DEVICE), Readings()
    sound, blank, overflowed, masked = (exact.half() for _ in range(4))
    blank[3], overflowed[3, 3], masked[3] = 0, math.inf, -math.inf
    pairs = [(sound, exact), (blank, exact), (overflowed, exact), (masked, masked.float())]
    indices = [readings.add_comparison(*pair, is_gradient=False) for pair in pairs]
    values = readings.read()
    assert [relative_error(values[i : i + 4]) for i in indices] == [0, 1, math.inf, 0]


def test_the_backward_of_a_view_belongs_to_the_module_that_made_it():
    layers = nn.Linear(16, 16), Apply(lambda x: x[:, :8]), nn.Linear(8, 1), Apply(torch.mean)
    model = nn.Sequential(*layers).to(DEVICE)
    handovers = Audited(model, torch.randn(4, 16, device=DEVICE)).measurement.handovers
    backward = [(h.giver.module, h.taker.module) for h in handovers if h.giver.backward]
    assert backward[-2:] == [("2", "1"), ("1", "0")]


def test_float8_is_said_not_to_be_audited():
    float8 = pytest.importorskip("torchao.float8")
    model = build()
    float8.convert_to_float8_training(
        model,
        config=float8.Float8LinearConfig(emulate=True),
        module_filter_fn=lambda _, name: name == "hot",
    )
    audited = Audited(model, dtype=BF16)
    assert (audited.measurement.float8_modules, audited.promoted) == (["hot"], [])
    report = audit(model, model, batches(1)[0], dtype="bf16")
    assert "float8 is not audited, and it is used in hot." in str(report)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_quick_products_round_as_the_half_kernel_does(dtype):
    a, b = torch.randn(2, 64, 64).to(dtype)
    a[0], b[:, 0] = 300, 300
    with QuickHalfProducts():
        quick = a @ b
    torch.testing.assert_close(quick, a @ b, atol=1e-3, rtol=torch.finfo(dtype).eps)
    assert quick[0, 0].isinf() == (dtype == FP16)
