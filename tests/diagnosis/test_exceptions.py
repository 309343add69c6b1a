"""Any exception is worth one replay in fp32, and is raised unchanged unless that repairs it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from precision_plugin import Guard
from precision_plugin.base.error_sites import ErrorSite
from tests.helpers import entry_points
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    actions,
    batches,
    build,
    half_only,
    one_step,
    only,
    sgd,
)

FP16 = {"dtype": "fp16", "init_scale": 16}
every_entry_point = pytest.mark.parametrize("train", entry_points.ALL)


def counted(model):
    calls = itertools.count()

    def count(*_):
        next(calls)

    model.embed.register_forward_pre_hook(count)
    return calls


def insists_on_fp32(x):
    if x.dtype != torch.float32:
        raise LookupError(f"no kernel for {x.dtype}")
    return x


class NoAmpDecorators(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return insists_on_fp32(grad)


@every_entry_point
@pytest.mark.parametrize("function", [insists_on_fp32, NoAmpDecorators.apply])
def test_whatever_its_type_and_wording(train, function):
    model = build(middle=Apply(function))
    guard = train(model, sgd(model), batches(2), **FP16)
    assert (actions(guard), entry_points.promoted(guard)) == (["promote"], ["middle"])
    assert "LookupError: no kernel" in only(guard, "promote").message


def asserts(x):
    assert (x.abs() >= 0).all()
    assert x.isfinite().all()
    return x


def solves(x):
    return x + 0 * torch.linalg.cholesky(torch.eye(16).to(x.device) + 0 * x.float()).sum()


@pytest.mark.parametrize("check", [asserts, solves])
def test_a_check_that_refuses_a_nan_blames_its_origin(check):
    guard, _ = one_step(build(gain=LOUD, middle=Apply(check)))
    assert guard.promoted == ["hot"]
    assert "hot overflowed fp16" in only(guard, "promote").message


def test_the_users_assert_on_a_bad_batch_is_theirs():
    with pytest.raises(AssertionError):
        one_step(build(middle=Apply(asserts)), batches(1, bad=[0])[0])


class TrialPruned(Exception):
    pass


@every_entry_point
@pytest.mark.parametrize(
    ("error", "runs"),
    [
        (KeyError("a bug"), 2),
        (FileNotFoundError("data"), 1),
        (torch.distributed.DistError("a peer has gone"), 1),
        (torch.OutOfMemoryError("CUDA out of memory."), 1),
        (TrialPruned(), 1),
    ],
)
def test_the_users_own_takes_as_few_replays_as_show_that(train, error, runs):
    class Raises(nn.Module):
        def forward(self, x):
            self.reached = True
            raise error

    model = build(middle=Raises())
    calls = counted(model)
    with pytest.raises(type(error)) as caught:
        train(model, sgd(model), batches(1), audit=False, **FP16)
    assert (caught.value, next(calls), model.middle.reached) == (error, runs, True)


@pytest.mark.parametrize("then", ["passes", "raises elsewhere"])
def test_one_that_a_half_replay_does_not_repeat_promotes_nothing(then):
    calls = itertools.count()

    def flaky(x):
        if next(calls) == 0:
            raise ValueError("once")
        return insists_on_fp32(x) if then == "raises elsewhere" else x

    model = build(middle=Apply(flaky))
    guard = Guard(model, sgd(model), **FP16)
    with pytest.raises(ValueError, match="once"):
        guard.step(model, batches(1)[0])
    assert guard.promoted == []


def under_own_autocast(x):
    with torch.autocast(DEVICE, torch.half):
        return F.linear(x * 1e3, torch.eye(16, device=x.device) * 1e3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 1e6).half(),
        lambda x: (x * 1e6).to(torch.float16),
        under_own_autocast,
    ],
    ids=["half", "to", "autocast"],
)
def test_a_modules_own_cast_is_overridden_where_it_overflows(function):
    guard, result = one_step(build(middle=Apply(lambda x: function(x).float())), dtype="bf16")
    assert (result.applied, guard.state_dict()["regions"]) == (True, {"middle": "forced"})
    assert "its own casts to half overridden" in only(guard, "promote").message


def test_but_not_by_exclude_nor_for_rounding():
    seen = []
    model = build(middle=Apply(lambda x: seen.append((x := x.half()).dtype) or x.float()))
    assert one_step(model, exclude=["middle"])[0].incidents == []
    assert set(seen) == {torch.half}


class Flash(Apply):
    def __init__(self):
        super().__init__(half_only)


@pytest.mark.parametrize("bad", ["the data", "the model"])
def test_a_bad_batch_costs_the_same_replays_at_any_depth(bad):
    def replays(depth):
        layers = (layer for _ in range(depth) for layer in (nn.Linear(16, 16), Flash()))
        model = build(middle=nn.Sequential(*layers))
        calls, guard = counted(model), Guard(model, sgd(model), audit=False, **FP16)
        batch = batches(1, bad=[0] if bad == "the data" else [])[0]
        for _ in range(2):
            before = next(calls)
            assert not guard.step(lambda batch: model(batch) / (bad == "the data"), batch).applied
        assert "fails in fp32 too" not in guard.incidents[-1].message
        return before, next(calls) - before - 1

    assert replays(4) == replays(32)
    assert replays(4)[1] <= 6


def test_a_skip_names_the_rows():
    (batch,) = batches(1)
    batch["x"][[3, 11], 1] = torch.nan
    assert "such rows: 3,11\n" in only(one_step(build(), batch)[0], "skip").message


def test_an_error_under_a_dispatch_mode_is_not_taken_for_a_compiled_one():
    with pytest.raises(RuntimeError) as caught, FlopCounterMode(display=False):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert not ErrorSite.of(caught.value).compiled
