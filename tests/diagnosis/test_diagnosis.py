"""Who is blamed, and that a replay is the same experiment as the attempt."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from precision_plugin import Guard
from tests.cases import atan2_backward, mask_fill_constant, where_unselected_branch
from tests.cases import attention_logit_overflow as attention
from tests.helpers import kit
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    Checkpointed,
    Net,
    actions,
    assert_same,
    batches,
    build,
    line_of,
    one_step,
    only,
    output_dtypes,
    sgd,
    to_device,
    train_stock,
)


def first_step_of(case):
    model = case.build().to(DEVICE)
    return one_step(model, to_device(case.batches()[0]), dtype=case.DTYPE, min_scale=16)[0]


def test_the_message_names_module_op_line_size_and_entry():
    model, (batch,) = build(gain=LOUD), batches(1)
    peak = model.hot(model.embed(batch["x"])).abs().max().item()
    incident = only(one_step(model)[0], "promote")
    assert (incident.step, incident.module, incident.op) == (0, "hot", "addmm")
    assert "self.hot(" in line_of(incident, kit.__file__)
    assert f"({peak // 1000:.0f}," in incident.message
    assert "the limit is 65,504" in incident.message
    assert incident.message.endswith('exclude=["hot"]')


@pytest.mark.parametrize(
    ("case", "action", "module", "op", "code"),
    [
        (attention, "promote", "attention", "bmm", "self.query(x) @"),
        (atan2_backward, "promote", "phase", "Atan2Backward0", "torch.atan2"),
        (mask_fill_constant, "promote", "pool", "masked_fill", "-1e9"),
        (where_unselected_branch, "skip", "activation", "exp", ".exp()"),
    ],
)
def test_each_kind_of_fault_is_traced_to_its_line(case, action, module, op, code):
    if action == "skip":
        model = case.build().to(DEVICE)
        guard = Guard(model, sgd(model), dtype=case.DTYPE)
        for batch in to_device(case.batches()[:20]):
            guard.step(model, batch)
    else:
        guard = first_step_of(case)
    incident = next(each for each in guard.incidents if each.action == action)
    assert (incident.module, incident.op) == (module, op)
    assert code in line_of(incident, case.__file__)


def test_a_modules_own_ops_are_promoted_and_its_children_stay_in_half():
    model = attention.build().to(DEVICE)
    dtypes = output_dtypes(model)
    one_step(model, to_device(attention.batches()[0]))
    assert (dtypes["attention"], dtypes["attention.query"]) == (torch.float, torch.half)


def test_a_harmless_infinity_is_not_blamed():
    model = build(gain=LOUD)
    model.stats = Apply(lambda x: torch.where(x.isfinite(), x, torch.zeros_like(x).log()))
    assert one_step(model)[0].promoted == ["hot"]


def test_an_underflow_is_repaired_where_it_happens_not_where_it_shows():
    tiny = Apply(lambda x: x.sigmoid() * 1e-4 * 1e-5)
    model = build(middle=nn.Sequential(tiny, Apply(torch.log)))
    guard, result = one_step(model)
    assert result.loss == pytest.approx(build(middle=model.middle)(batches(1)[0]).item(), rel=1e-2)
    assert guard.promoted == ["middle.0"]


def test_two_faults_in_one_batch():
    model = build(gain=LOUD, middle=nn.Sequential(nn.LayerNorm(16), build(gain=LOUD).hot))
    assert sorted(one_step(model)[0].promoted) == ["hot", "middle.1"]


def test_a_module_that_fails_only_on_its_second_call():
    class Twice(Net):
        def predict(self, x):
            return self.head(self.norm(self.hot(self.hot(self.embed(x)))))

    assert one_step(build(Twice, gain=1e3))[0].promoted == ["hot"]


def test_a_fault_in_the_loss_function_promotes_the_root_alone():
    model = build()
    dtypes = output_dtypes(model)
    guard, result = one_step(model, loss_fn=lambda b: (model.predict(b["x"]) * 1e6 / 1e6).mean())
    assert (result.applied, guard.promoted, dtypes["head"]) == (True, [""], torch.half)


def test_the_set_grows_when_a_later_batch_needs_it():
    model, data = build(gain=5e3), batches(3)
    data[2]["x"] *= 100
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)
    assert all(guard.step(model, batch).applied for batch in data)
    assert (only(guard, "promote").step, guard.promoted) == (2, ["hot"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("case", [attention, atan2_backward])
def test_activation_checkpointing_changes_nothing(case, reentrant):
    def train(checkpointed):
        model = case.build().to(DEVICE)
        if checkpointed:
            inner = model.get_submodule(case.CULPRIT)
            model.add_module(case.CULPRIT, Checkpointed(inner, reentrant))
        guard = Guard(
            model, sgd(model, 1e-6), dtype="fp16", init_scale=16, min_scale=16, audit=False
        )
        assert all(guard.step(model, b).applied for b in to_device(case.batches()[:3]))
        return list(model.parameters()), guard.promoted

    weights, promoted = train(checkpointed=True)
    assert promoted == [f"{case.CULPRIT}.inner"]
    torch.testing.assert_close(weights, train(checkpointed=False)[0])


def test_every_global_generator_is_rewound():
    draws = []

    def draw(x):
        draws.append((random.random(), np.random.rand(), torch.rand(1, device=DEVICE).item()))
        return x

    one_step(build(gain=LOUD, middle=Apply(draw)))
    assert len(draws) > 2
    assert len(set(draws)) == 1


def test_buffers_and_metrics_count_a_healed_batch_once():
    model, reference = build(gain=LOUD, batch_norm=True), build(gain=LOUD, batch_norm=True)
    model.total = torchmetrics.SumMetric(nan_strategy="disable").to(DEVICE)

    def loss_fn(batch):
        model.total.update(1)
        return model(batch)

    one_step(model, loss_fn=loss_fn)
    assert model.total.compute() == 1
    del model.total
    assert_same(model, train_stock(reference, sgd(reference), batches(1)), tolerance=2e-3)


def test_a_batch_that_the_forward_edits_is_replayed_as_it_came():
    def loss_fn(batch):
        batch["cache"].append(batch.pop("y"))
        return F.mse_loss(model.predict(batch["x"].mul_(2)), sum(batch["cache"]))

    model, (batch,) = build(gain=LOUD), batches(1)
    expected = model({"x": batch["x"] * 2, "y": batch["y"]}).item()
    _, result = one_step(model, {**batch, "cache": []}, loss_fn)
    assert result.loss == pytest.approx(expected, rel=2e-3)


def test_an_edit_with_no_copy_proves_nothing_and_is_copied_next_time():
    model = build(gain=5e3)
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)
    guard.step(model, batches(1)[0])
    applied = [
        guard.step(lambda b: model(b | {"x": b["x"].mul_(99)}), b).applied for b in batches(2)
    ]
    assert (applied, actions(guard)) == ([False, True], ["skip", "promote"])
    assert "changed in place" in only(guard, "skip").message


def test_a_fault_that_does_not_come_back_proves_nothing():
    factors = iter([math.nan])
    guard, result = one_step(build(middle=Apply(lambda x: x * next(factors, 1))), audit=False)
    assert (result.applied, guard.promoted) == (False, [])
    assert "did not come back" in only(guard, "skip").message


def test_a_replay_that_runs_out_of_memory_ends_as_in_stock():
    def hungry(x):
        return x + torch.empty(2**50 if x.dtype == torch.float else 0, device=x.device)[:0].sum()

    guard, result = one_step(build(gain=LOUD, middle=Apply(hungry)))
    assert (result.applied, guard.promoted) == (False, [])
    assert "out of memory" in only(guard, "failure").message
    assert guard.loss_scale == 8
