"""While nothing is wrong, the user's code runs as it does under stock."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import Guard, protect
from tests.helpers import entry_points
from tests.helpers.entry_points import make_accelerator
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Sam,
    actions,
    adam,
    assert_same,
    batches,
    build,
    one_step,
    sgd,
)

every_entry_point = pytest.mark.parametrize("train", entry_points.ALL)


@every_entry_point
def test_the_users_code_runs_once_for_each_batch(train):
    model, calls = build(), []
    model.hot.register_forward_hook(lambda *_: calls.append(None))
    train(model, adam(model), batches(102), dtype="bf16")
    assert len(calls) == 102


@every_entry_point
def test_with_no_logger_no_file_is_written(train):
    model = build()
    train(model, adam(model), batches(3), dtype="bf16").close()
    assert [path for path in Path().rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    "train", [t for t in entry_points.UNSCALING if t is not entry_points.closure]
)
def test_gradients_outside_the_optimizer_are_unscaled_too(train):
    model, reference, seen = build(), build(), []
    reference(batches(1)[0]).backward()
    optimizer = torch.optim.SGD(model.head.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.hot.weight.grad.clone()))
    train(model, optimizer, batches(1), dtype="fp16", init_scale=256)
    torch.testing.assert_close(seen[0], reference.hot.weight.grad, atol=5e-3, rtol=0)


class EditsWhatItSaved(torch.autograd.Function):
    """Like a fused cross-entropy, whose backward scales a saved tensor in place, unseen."""

    runs = 0

    @staticmethod
    def forward(ctx, out, y):
        ctx.gradient = 2 * (out.float() - y) / y.numel()
        return F.mse_loss(out.float(), y)

    @staticmethod
    def backward(ctx, grad):
        EditsWhatItSaved.runs += 1
        return ctx.gradient.mul_(grad), None


def test_no_backward_of_the_users_runs_twice():
    model, (batch,), EditsWhatItSaved.runs = build(), batches(1), 0
    guard, norms = Guard(model, sgd(model, 0), dtype="fp16", init_scale=256), []
    for step in range(6):
        with guard.autocast():
            out = model.predict(batch["x"])
        if step == 1:
            out.register_hook(lambda grad: grad * torch.inf)
        guard.backward(EditsWhatItSaved.apply(out, batch["y"]) / 8)
        norms.append(guard.step().grad_norm)
    assert EditsWhatItSaved.runs == 6
    assert norms[2:] == pytest.approx([norms[0]] * 4, rel=1e-3)


@pytest.mark.parametrize("make", [lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 3), Sam.of])
def test_accelerate_passes_the_closure_on(make):
    def run(protected):
        model, accelerator = build(), make_accelerator(mixed_precision="bf16")
        guard = protect(accelerator) if protected else None
        prepared, optimizer = accelerator.prepare(model, make(model))
        for batch in batches(4, bad=[2]) if protected else batches(2) + batches(4)[3:]:

            def closure(batch=batch):
                optimizer.zero_grad()
                accelerator.backward(loss := prepared(batch))
                return loss

            optimizer.step(closure)
            assert optimizer.step_was_skipped == bool(batch["x"].isnan().any())
        return model, guard

    (model, guard), (stock, _) = run(True), run(False)
    assert actions(guard) == ["skip"]
    assert_same(model, stock)


def test_a_promoted_model_can_be_cast_afterwards():
    model, (batch,) = build(gain=LOUD), batches(1)
    guard, _ = one_step(model)
    with torch.no_grad(), guard.autocast():
        expected = model(batch).item()
        assert model.half()(batch).item() == pytest.approx(expected, rel=0.01)


def test_a_promoted_model_can_be_scripted_and_exported_and_stays_promoted():
    layers = [nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 2)]
    model, x = nn.Sequential(*layers).to(DEVICE), batches(1)[0]["x"]
    guard = Guard(model, sgd(model), dtype="bf16")
    guard.load_state_dict(guard.state_dict() | {"regions": {"1": "own", "2": "tree"}})
    for made in (torch.jit.script(model), torch.export.export(model, (x,)).module()):
        assert torch.equal(made(x), model(x))
    assert list(model) == layers
    with torch.autocast(DEVICE, torch.bfloat16):
        assert model(x).dtype == copy.deepcopy(model)(x).dtype == torch.float32
