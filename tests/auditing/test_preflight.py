"""`audit()` measures, advises, and changes nothing."""

import copy
import io
import math
from collections import OrderedDict

import pytest
import torch
from rich.console import Console
from torch import nn

from precision_plugin import Guard, PrecisionError, SettingsError, audit
from tests.cases import atan2_backward, mask_fill_constant, rotary_position_collapse
from tests.helpers.kit import (
    LOUD,
    Apply,
    assert_same,
    attachments,
    batches,
    build,
    half_only,
    rms_norm,
    sgd,
    silent,
    to_device,
)


def ask(model, dtype="fp16"):
    return audit(model, model, batches(1)[0], dtype=dtype)


def test_a_healthy_model():
    model, (batch,) = build(), batches(1)
    report = ask(model)
    assert (report.exclude, report.dtype) == ([], torch.float16)
    assert all(row.error < 0.01 and row.underflow == 0 for row in report.modules.values())
    peak = model.embed(batch["x"]).abs().max().item()
    assert report.modules["embed"].headroom == pytest.approx(65504 / peak)
    assert "Nothing to exclude." in str(report)


def test_the_list_that_it_gives_is_enough():
    model = silent()
    report = ask(model)
    assert report.exclude == ["middle"]
    assert report.modules["hot"].error < 0.01 < report.modules["middle"].error
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=256, exclude=report.exclude)
    assert guard.step(model, batches(1)[0]).applied
    assert guard.incidents == []


def test_an_overflow_shows_as_lack_of_headroom():
    report = ask(build(gain=LOUD))
    assert report.exclude == ["hot"]
    assert report.modules["hot"].headroom < 1
    assert report.modules["hot"].error == math.inf


@pytest.mark.parametrize("case", [mask_fill_constant, atan2_backward, rotary_position_collapse])
def test_faults_that_raise_or_lie_in_the_backward_or_round(case):
    model = case.build()
    assert audit(model, model, case.batches()[0], dtype=case.DTYPE).exclude == [case.CULPRIT]


def test_underflow_is_placed_where_it_happens():
    def faint_gradient(x):
        return x.detach() + (x - x.detach()).float() * 1e-13

    model = build(middle=Apply(faint_gradient))
    rows = ask(model).modules
    assert (rows["hot"].underflow, rows["head"].underflow) == (1, 0)
    assert ask(model, "bf16").modules["hot"].underflow == 0


def test_it_changes_nothing():
    model, batch = silent(dropout=0.3, batch_norm=True), batches(1)[0]
    model(batch).backward()
    model.head.bias.grad = None
    before, rng = copy.deepcopy(model), torch.get_rng_state()
    grads = copy.deepcopy([p.grad for p in model.parameters()])
    assert audit(model, lambda b: (model(b), "extra"), batch, dtype="fp16").exclude == ["middle"]
    assert_same(model, before)
    torch.testing.assert_close([p.grad for p in model.parameters()], grads, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), rng)
    assert (attachments(model), model.drop.training, model.drop.p) == ([], True, 0.3)


def test_a_guard_keeps_its_promotions():
    model, data = silent(), batches(2)
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=256)
    guard.step(model, data[0])
    ask(model)
    expected = model(data[1]).item()
    assert guard.step(model, data[1]).loss == pytest.approx(expected, rel=0.01)


def test_names_stay_text():
    name = "<script>[red]x"
    model = build(middle=nn.Sequential(OrderedDict({name: nn.ReLU()})))
    report, terminal = ask(model), io.StringIO()
    Console(file=terminal, width=100).print(report)
    assert name in str(report)
    assert name in terminal.getvalue()
    assert "<script>" not in report._repr_html_()
    assert "&lt;script&gt;[red]x" in report._repr_html_()


def test_a_frozen_model_has_no_underflow_to_measure():
    report = ask(silent().requires_grad_(False))
    assert (report.exclude, report.modules["hot"].underflow) == (["middle"], None)


def test_refusals():
    model = build()
    with pytest.raises(SettingsError, match="nothing to compare"):
        ask(model, "fp32")
    with pytest.raises(PrecisionError, match="scalar loss"):
        audit(model, model.predict, batches(1)[0]["x"], dtype="fp16")
    with pytest.raises(PrecisionError, match="not finite in fp32"):
        audit(model, model, to_device(batches(1, bad=[0])[0]), dtype="fp16")


def test_a_kernel_with_no_fp32_form_hides_no_fault():
    middle = torch.nn.Sequential(Apply(half_only), Apply(rms_norm))
    assert ask(build(gain=3000, middle=middle)).exclude == ["middle.1"]
