"""Faults of the forward that stay finite are found, and chance is not taken for one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin.auditing.half_buffers import widen_buffers
from precision_plugin.auditing.suspects import Harm
from precision_plugin.numerics.regions import Scope
from precision_plugin.reporting import audit_messages
from tests.auditing.driver import BF16, FP16, Audited, worst_output
from tests.cases import rmsnorm_variance_overflow, rotary_position_collapse, timestep_rounding
from tests.helpers.kit import DEVICE, Apply, build, line_of, rms_norm, to_device


def rows(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return to_device({"x": x, "y": x[:, :2].tanh()})


def said(audited):
    (finding,) = audited.findings
    return audit_messages.promoted(finding.modules[0], finding)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_an_overflow_that_a_norm_swallows(dropout):
    audited = Audited(build(gain=3000, dropout=dropout, middle=Apply(rms_norm)))
    (finding,) = audited.findings
    assert (audited.promoted, finding.origin.op) == (["middle"], "mul")
    assert finding.origin.location.startswith("kit.py")
    assert finding.origin.magnitude > 65504
    assert finding.after < 0.002 < 0.9 < finding.before
    assert 'exclude=["middle"]' in said(audited)
    assert 'exclude=["middle"]' in audit_messages.not_healed(finding)
    assert audited.regions.plan == {}


@pytest.mark.parametrize(
    "case", [rmsnorm_variance_overflow, rotary_position_collapse, timestep_rounding]
)
def test_the_silent_failure_cases(case):
    dtype = FP16 if case.DTYPE == "fp16" else BF16
    audited = Audited(case.build(), case.batches()[0], dtype, backward=False)
    assert audited.promoted == [case.CULPRIT]


def test_one_fault_behind_another():
    louder = Apply(lambda x: x.half() * 1000 + 1)
    layers = nn.Sequential(Apply(rms_norm), louder, Apply(rms_norm))
    assert Audited(build(gain=3000, middle=layers)).promoted == ["middle.0", "middle.2"]


def test_an_overflow_in_one_row_of_thousands():
    batch = rows(40000)
    batch["x"][5] *= 2000
    assert Audited(build(middle=Apply(rms_norm)), batch, backward=False).promoted == ["middle"]


def test_an_infinity_that_the_next_module_clamps():
    audited = Audited(build(gain=3e5, middle=Apply(lambda x: x.clamp(-6e4, 6e4))))
    assert audited.promoted == ["hot"]
    assert "hides" in said(audited)


def clamped_in_half(x):
    x = x * 2e5
    if x.dtype == torch.float16:
        x = x.clamp(-6e4, 6e4)
    return x / 2e5


def clamped_early_in_half(x):
    x = x * 2e3
    return (x.clamp(-500, 500) if x.dtype == torch.float16 else x) / 2e3


def infinities_replaced(x):
    x = x * 2e5
    return x.masked_fill(x.isinf(), 0) / 2e5


def epsilon_of_the_dtype(x):
    x = x / 100
    return x / (x.abs() + torch.finfo(x.dtype).eps)


@pytest.mark.parametrize(
    "function", [clamped_in_half, clamped_early_in_half, infinities_replaced, epsilon_of_the_dtype]
)
def test_branches_and_constants_that_depend_on_the_dtype(function):
    assert Audited(build(middle=Apply(function)), scale=1).promoted == ["middle"]


def test_a_fixed_constant_that_equals_an_epsilon_promotes_nothing():
    model = build(middle=Apply(lambda x: x / 100 / ((x / 100).abs() + 1 / 128)))
    assert Audited(model, dtype=BF16).promoted == []


def test_an_infinity_that_does_no_harm_is_no_suspect():
    audited = Audited(build(middle=Apply(lambda x: x + 1 / (1 + (x.detach() + 20).exp()))))
    assert (audited.measurement.overflows[0].op, audited.calls) == ("exp", 1)


def test_rounding_that_the_next_module_magnifies_is_blamed_on_its_maker():
    model = build(gain=500, middle=Apply(lambda x: x.float().sin()))
    audited = Audited(model, dtype=BF16, exclude=["embed"])
    assert audited.promoted == ["hot"]
    assert "middle is inexact in bf16" in said(audited)


def test_a_cast_of_its_own_is_not_promoted_for_rounding():
    audited = Audited(build(middle=Apply(lambda x: (x + 2000).half().float() - 2000)))
    assert worst_output(audited.measurement) > 0.3
    assert (audited.promoted, audited.findings) == ([], [])


def test_a_module_that_hands_on_the_other_half_dtype():
    audited = Audited(build(middle=Apply(lambda x: x.half().float())), dtype=BF16)
    assert (audited.calls, audited.measurement.skipped_ops) == (1, {})


def test_positions_rounded_together_are_no_near_tie():
    def look_up(x):
        position = torch.arange(4096, 4112, device=x.device).to(x.dtype).long()
        return x[position - position[0] & 15]

    assert Audited(build(middle=Apply(look_up)), dtype=BF16).promoted == ["middle"]


def test_weights_that_stay_in_half():
    model = build().bfloat16()
    model.middle = Apply(lambda x: (torch.arange(16, device=x.device) + 999).to(x).sin() * x)
    assert Audited(model, dtype=BF16).promoted[0] == "middle"


def route(x):
    top = (x.float().abs() + 100).to(x.dtype).topk(2).indices
    return x * torch.zeros_like(x).scatter(1, top, 1)


CHOOSERS = {
    "topk": route,
    "argmax": lambda x: x * F.one_hot((x + 100).argmax(-1), 16),
    "max": lambda x: x * F.one_hot((x + 100).max(-1).indices, 16),
    "sort": lambda x: x.gather(1, (x + 100).argsort(-1)),
    "gt": lambda x: x * (x + 200 > 200),
}


@pytest.mark.parametrize("op", CHOOSERS)
def test_choices_that_are_wrong_row_after_row(op):
    audited = Audited(build(middle=Apply(CHOOSERS[op])), rows(256), BF16)
    (finding,) = audited.findings
    assert (audited.promoted, finding.harm, finding.origin.op) == (["middle"], Harm.CHOICE, op)
    assert "100" in line_of(finding.origin, __file__) or op == "gt"
    assert f"of the results of its {op} are wrong" in said(audited)


def test_wrong_choices_that_the_loss_does_not_use():
    seen = []
    model = build(middle=Apply(lambda x: (seen.append((x + 100).argmax(-1)), x)[1]))
    assert Audited(model, rows(256), BF16).calls == 1


def test_near_ties_among_many_candidates():
    model = build(middle=Apply(lambda x: x + x.repeat(1, 64).mul(1.3).sort().values[:, :16]))
    assert Audited(model, rows(256), BF16).calls == 1


def attend(x):
    return F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)[0]


def masked(x):
    hidden = torch.eye(16, device=x.device, dtype=torch.bool)
    return x.masked_fill(hidden, torch.finfo(x.dtype).min)


CHANCE = {
    **{f"a few rows of {op}": CHOOSERS[op] for op in ("topk", "argmax", "max", "sort")},
    "threshold": lambda x: (x + 1) * (x + 8 > 8),
    "rounding": lambda x: x + (x.detach() * 2).round(),
    "sampling": lambda x: x * F.one_hot((x + 100).softmax(-1).multinomial(1)[:, 0], 16),
    "noise": lambda x: x + torch.randn_like(x),
    "dropout": lambda x: x * torch.empty_like(x).bernoulli_(0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "attention dropout": attend,
    "a mask of the dtype's minimum": nn.Sequential(Apply(masked), nn.Softmax(-1)),
    "a mask that overflows": nn.Sequential(Apply(lambda x: masked(x) * 2), nn.Softmax(-1)),
    "an infinite mask": lambda x: masked(x).mul(math.e).softmax(-1),
}


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("kind", CHANCE)
def test_chance_and_near_ties_are_no_suspects(kind, dtype):
    middle = CHANCE[kind] if isinstance(CHANCE[kind], nn.Module) else Apply(CHANCE[kind])
    audited = Audited(build(middle=middle), dtype=dtype)
    assert (audited.calls, audited.measurement.skipped_ops) == (1, {})


def flash(x):
    if x.dtype == torch.float32:
        raise RuntimeError("FlashAttention only supports fp16 and bf16 data type")
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


def test_a_half_only_kernel_behind_the_fault_stays_in_half():
    model = build(gain=3000, middle=nn.Sequential(Apply(rms_norm), Apply(flash)))
    assert Audited(model).verdict.plan == {"middle.0": Scope.OWN, "middle.1": Scope.HALF}


class Average(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("mean", torch.full((16,), 2.0, dtype=BF16))

    def forward(self, x):
        self.update(self, x.detach().mean(0))
        return x - self.mean


def assigned(self, new):
    self.mean = 0.9995 * self.mean + 0.0005 * new


UPDATES = {
    "in place": lambda self, new: self.mean.mul_(0.9995).add_(new, alpha=0.0005),
    "copied": lambda self, new: self.mean.data.copy_(0.9995 * self.mean + 0.0005 * new),
    "assigned": assigned,
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_buffer_whose_update_is_rounded_away(update):
    model = build(middle=Average(UPDATES[update]))
    audited = Audited(model, dtype=BF16)
    (finding,) = audited.findings
    assert (audited.verdict.buffers, finding.before, finding.after) == (["middle.mean"], 1, 0)
    assert "keep the buffer in fp32" in audit_messages.advised(finding)
    assert model.middle.mean.dtype == BF16
    widen_buffers(audited.tree, audited.verdict.buffers)
    assert Audited(model, dtype=BF16).calls == 1
    assert model.middle.mean.max() < 2


def test_batch_norm_statistics_that_stand_still():
    model = build(batch_norm=True).bfloat16()
    assert Audited(model, dtype=BF16).calls == 1
    model.stats.momentum = 1e-4
    assert "stats.running_var" in Audited(model, dtype=BF16).verdict.buffers


def test_a_table_that_is_made_anew_is_no_update():
    def rebuild(self, new):
        self.mean.copy_(torch.arange(16.0, device=DEVICE).cos())

    model = build(middle=Average(rebuild))
    assert [Audited(model, dtype=BF16).calls for _ in range(2)] == [1, 1]
