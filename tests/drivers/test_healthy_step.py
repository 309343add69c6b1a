"""The short cuts of a healthy step change no result, and hide nothing from a hook."""

import math
import sys
from types import MethodType

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from precision_plugin import Guard, SafeMixedPrecision
from precision_plugin.base.ranks import ALONE
from precision_plugin.numerics import norms
from precision_plugin.replay.undo import capture_rng
from tests.helpers import entry_points
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import DEVICE, ROOT, actions, adam, assert_same, batches, build, train_stock

FP16 = {"dtype": "fp16", "init_scale": 256}


def norm_of(model):
    return nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


def true_norm():
    (model := build())(batches(1)[0]).backward()
    return pytest.approx(norm_of(model), rel=1e-2)


@pytest.mark.parametrize("train", entry_points.ALL)
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimizer_gets_the_same_gradients_as_in_stock(train, clip, kind):
    """With this epsilon, Adam shows a gradient of the wrong size."""
    stock, model = build(), build()
    optimizers = [kind(m.parameters(), 0.5, eps=1, fused=True) for m in (stock, model)]
    train_stock(stock, optimizers[0], batches(6), torch.float16, clip=clip)
    train(model, optimizers[1], batches(6), clip=clip, **FP16)
    assert_same(model, stock, 1e-3 if clip else 0)
    assert not hasattr(optimizers[1], "grad_scale")


@pytest.mark.parametrize("train", entry_points.UNSCALING)
@pytest.mark.parametrize("way", ["pre-hook", "post-hook", "global hook", "wrapper", "subclass"])
def test_code_around_a_fused_step_sees_true_gradients(train, way, request):
    model, seen = build(), []

    def look(*_):
        seen.append(norm_of(model))

    class Own(torch.optim.Adam):
        def step(self, closure=None):
            look()
            super().step()

    optimizer = (Own if way == "subclass" else torch.optim.Adam)(model.parameters(), fused=True)
    if way == "pre-hook":
        optimizer.register_step_pre_hook(look)
    elif way == "post-hook":
        optimizer.register_step_post_hook(look)
    elif way == "global hook":
        request.addfinalizer(register_optimizer_step_pre_hook(look).remove)
    elif way == "wrapper":
        step = optimizer.step
        optimizer.step = MethodType(lambda _, closure=None: look() or step(), optimizer)
    train(model, optimizer, batches(1), **FP16)
    assert seen[0] == true_norm()


@pytest.mark.parametrize(
    ("owner", "hook"),
    [
        ("module", "on_before_optimizer_step"),
        ("callback", "on_before_optimizer_step"),
        ("module", "configure_gradient_clipping"),
    ],
)
def test_lightnings_hooks_see_true_gradients(owner, hook):
    model, seen = build(), []
    methods = {hook: lambda *_, **__: seen.append(norm_of(model))}
    task = type("Own", (Task,), methods if owner == "module" else {})
    callback = type("Own", (L.Callback,), methods if owner == "callback" else {})
    trainer = make_trainer(precision=SafeMixedPrecision(**FP16), callbacks=callback())
    trainer.fit(task(model, adam(model, fused=True)), loader(batches(1)))
    assert seen == [true_norm()]


@pytest.mark.parametrize("through_data", [False, True])
def test_gradients_that_were_edited_after_the_backward_are_clipped_as_they_are(through_data):
    model = build()
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 1), max_grad_norm=50, **FP16)
    with guard.autocast():
        loss = model(batches(1)[0])
    guard.backward(loss)
    for weight in model.parameters():
        (weight.grad.data if through_data else weight.grad).mul_(1000)
    guard.step()
    moved = nn.utils.parameters_to_vector(model.parameters()).detach() - before
    assert moved.norm().item() == pytest.approx(50, rel=1e-4)


def test_a_gradient_that_was_replaced_is_checked_again():
    """In bf16 nothing unscales it, so the second replacement has the first's id and version."""
    model = build()
    guard, weight = Guard(model, adam(model), dtype="bf16"), model.embed.weight
    for batch in batches(10):
        with guard.autocast():
            loss = model(batch)
        guard.backward(loss)
        weight.grad = weight.grad * 0
        weight.grad = weight.grad / 0
        assert not guard.step().applied


def test_a_nan_that_was_written_through_data_is_rolled_back():
    model = build()
    guard = Guard(model, adam(model), **FP16)
    for step, batch in enumerate(batches(8)):
        with guard.autocast():
            loss = model(batch)
        guard.backward(loss)
        if step == 5:
            model.head.weight.grad.data[0] = math.nan
        guard.step()
    assert actions(guard) == ["rollback"]
    assert all(weight.isfinite().all() for weight in model.parameters())


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("train", "reads"),
    [
        (entry_points.closure, 1),
        (entry_points.automatic, 1),
        (entry_points.manual, 1),
        (entry_points.own_loop, 2),
        (entry_points.fabric, 3),  # its clipping has a check of its own
        (entry_points.accelerate, 2),
    ],
)
def test_a_step_reads_the_device_once_and_once_for_a_model_call(train, reads, dtype):
    def count(steps):
        model = build(dropout=0.1)
        with HostReads() as seen:
            train(model, adam(model, fused=True), batches(steps), clip=1, **FP16 | {"dtype": dtype})
        return seen.count

    assert count(15) - count(10) == 5 * reads


@pytest.mark.parametrize("size", [2**13, 2**24])
@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e30])
def test_the_norm_of_a_large_gradient(size, magnitude):
    weight = torch.empty(size, device=DEVICE)
    weight.grad = torch.randn_like(weight) * magnitude
    exact = weight.grad.double().norm().item()
    assert norms.read(ALONE, [], [weight])[1] == pytest.approx(exact, rel=1e-3, abs=0)
    weight.grad[-1] = math.inf
    assert norms.read(ALONE, [], [weight])[1] == math.inf


@given(st.lists(st.sampled_from(["normal", "uniform", "many", "seed", "rewind"]), max_size=12))
def test_numpys_generator_is_captured_whatever_came_before(history):
    back = capture_rng([])
    moves = {
        "normal": np.random.randn,
        "uniform": np.random.rand,
        "many": lambda: np.random.rand(312),  # all 624 words, so the position is the same
        "seed": lambda: np.random.seed(3),
        "rewind": back,
    }
    for move in history:
        moves[move]()
        undo = capture_rng([])
        state = np.random.get_state()
        expected = np.random.randn(2).tolist()
        undo()
        assert np.random.randn(2).tolist() == expected
        np.random.set_state(state)
        capture_rng([])


def count_calls(train, steps, layers):
    """Count the Python functions of the package that are entered, generators and all."""
    model, calls = build(middle=nn.Sequential(*[nn.LayerNorm(16) for _ in range(layers)])), []
    optimizer, package = adam(model), str(ROOT / "precision_plugin")

    def count(frame, event, _):
        calls[-1] += event == "call" and frame.f_code.co_filename.startswith(package)

    calls.append(0)
    optimizer.register_step_post_hook(lambda *_: calls.append(0))
    sys.setprofile(count)
    try:
        train(model, optimizer, batches(steps), clip=0.01, dtype="bf16").close()
    finally:
        sys.setprofile(None)
    return calls[-2]


@pytest.mark.parametrize(
    ("train", "most"),
    [
        (entry_points.closure, 205),
        (entry_points.automatic, 280),
        (entry_points.manual, 280),
        (entry_points.own_loop, 360),
        (entry_points.one_line, 445),
        (entry_points.fabric, 385),
        (entry_points.accelerate, 360),
        (entry_points.hf_trainer, 390),
    ],
)
def test_a_step_makes_few_calls_and_no_more_for_a_larger_model(train, most):
    """Step 30 has no audit, and no snapshot is taken or on trial."""
    small, large = count_calls(train, 30, layers=0), count_calls(train, 30, layers=20)
    assert large <= small <= most
