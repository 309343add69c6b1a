"""What `protect(model, optimizer)` heals, skips and rolls back."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import protect
from tests.helpers.compensated import Unhooked
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Predictor,
    actions,
    adam,
    assert_same,
    batches,
    build,
    sgd,
)
from tests.helpers.torch_loops import BF16, FP16, Gan, autocast, make_scaler, recipe


def error_of(model):
    with torch.no_grad():
        batch = batches(1)[0]
        return F.mse_loss(model.eval().float()(batch["x"]), batch["y"]).item()


def test_an_overflow_is_healed_and_the_run_is_that_with_the_module_in_fp32():
    excluded, model = build(Predictor, LOUD), build(Predictor, LOUD)
    protect(excluded, optimizer := sgd(excluded), exclude=["hot"])
    expected = recipe(excluded, optimizer, batches(12))
    guard = protect(model, optimizer := sgd(model))
    torch.testing.assert_close(recipe(model, optimizer, batches(12)), expected, equal_nan=True)
    assert (guard.promoted, math.isfinite(expected[-1][1])) == (["hot"], True)


def test_a_nan_batch_costs_its_step_and_not_the_scale():
    reference, model = (build(Predictor, batch_norm=True) for _ in range(2))
    data, scalers = batches(8, bad=[3]), [make_scaler(init_scale=64) for _ in range(2)]
    recipe(reference, adam(reference), data[:3] + data[4:], scaler=scalers[0])
    guard = protect(model, optimizer := adam(model))
    recipe(model, optimizer, data, scaler=scalers[1])
    assert (actions(guard), scalers[1].state_dict()) == (["skip"], scalers[0].state_dict())
    assert_same(model, reference)


@pytest.mark.parametrize("bad", [0, 3])
def test_fp32_skips_too(bad):
    reference, model = (build(Predictor, batch_norm=True) for _ in range(2))
    data = batches(6, bad=[bad])
    recipe(reference, adam(reference), data[:bad] + data[bad + 1 :], torch.float32)
    guard = protect(model, optimizer := adam(model))
    recipe(model, optimizer, data, torch.float32)
    assert actions(guard) == ["skip"]
    assert_same(model, reference)


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA's autocast computes this function in fp32")
def test_a_scale_that_fell_for_nothing_is_given_back_to_the_scaler():
    class Root(nn.Module):
        def forward(self, x):
            return x + (x * 1e-5).square().sqrt()

    model, scaler = build(Predictor, middle=Root()), make_scaler(init_scale=64, growth_interval=99)
    guard = protect(model, optimizer := adam(model), audit=False)
    recipe(model, optimizer, batches(40), scaler=scaler)
    assert (guard.promoted, scaler.get_scale(), error_of(model) < 0.5) == (["middle"], 64, True)


def test_the_gradients_of_a_redo_are_at_the_scalers_scale():
    """The loss overflows in the loop's own code, and its gradient needs a lower scale."""

    def criterion(output, _):
        return (output * 3e5).square().mean() / 9e10

    reference, model = build(Predictor), build(Predictor)
    recipe(reference, sgd(reference), batches(1), torch.float32, criterion)
    guard = protect(model, optimizer := sgd(model))
    recipe(model, optimizer, batches(1), FP16, criterion, make_scaler(init_scale=2.0**24))
    assert (guard.promoted, guard.loss_scale < 2.0**24) == ([""], True)
    assert_same(model, reference, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_half_weights_get_masters_in_a_loop_with_no_autocast(dtype):
    model = build(Predictor).to(dtype)
    guard = protect(model, optimizer := adam(model))
    for batch in batches(60):
        output = model(batch["x"].to(dtype))
        F.mse_loss(output, batch["y"].to(dtype)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (output.dtype, model.head.weight.dtype) == (dtype, torch.float32)
    guard.close()
    assert error_of(model) < 0.3


def test_a_scaler_can_unscale_weights_that_were_fp16():
    model = build(Predictor).half()
    guard = protect(model, optimizer := adam(model))
    assert recipe(model, optimizer, batches(60))[-1][0] < 0.3
    assert actions(guard)[0] == "upcast"


@pytest.mark.parametrize("looks_at", ["loss", "norm"])
@pytest.mark.parametrize("fault", ["batch", "weights"])
def test_a_loop_that_passes_over_what_is_not_finite(looks_at, fault):
    model = build(Predictor)
    guard, applied = protect(model, optimizer := adam(model)), 0
    for step, batch in enumerate(batches(90, bad=[5] if fault == "batch" else ())):
        if (step, fault) == (5, "weights"):
            model.embed.weight.data[0, 0] = math.nan
        optimizer.zero_grad()
        with autocast(BF16):
            loss = F.mse_loss(model(batch["x"]), batch["y"])
        if looks_at == "loss" and not loss.isfinite():
            continue
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            applied += 1
            optimizer.step()
    assert ("rollback" in actions(guard)) == (fault == "weights")
    assert applied == 89 or (fault == "weights" and applied > 50)
    assert error_of(model) < 0.3


def test_gradients_that_are_set_by_hand_are_checked_and_rolled_back():
    model = build(Predictor)
    guard = protect(model, optimizer := adam(model))
    for step, batch in enumerate(batches(60, bad=[5])):
        if step == 9:
            model.embed.weight.data[0, 0] = math.nan
        with autocast(BF16):
            loss = F.mse_loss(model(batch["x"]), batch["y"])
        for weight in model.parameters():
            (weight.grad,) = torch.autograd.grad(loss, weight, retain_graph=True)
        optimizer.step()
    assert (actions(guard), error_of(model) < 0.3) == (["skip", "rollback"], True)


@pytest.mark.parametrize("at_fault", ["generator", "critic"])
def test_in_a_gan_only_the_network_at_fault_is_promoted(at_fault):
    gan = build(Gan, **{f"{at_fault}_gain": LOUD})
    guard = protect(dict(gan), optimizers := gan.optimizers())
    seen = gan.fit(optimizers, batches(20), [make_scaler()] * 2)
    assert (guard.promoted, torch.tensor(seen).isfinite().all()) == ([f"{at_fault}.hot"], True)


def test_promotions_are_resumed_before_the_dtype_has_been_seen(caplog):
    first, model = build(Predictor, LOUD), build(Predictor, LOUD)
    saved = protect(first, optimizer := sgd(first))
    recipe(first, optimizer, batches(2))
    caplog.clear()
    guard = protect(model, optimizer := sgd(model))
    guard.load_state_dict(saved.state_dict())
    assert math.isfinite(recipe(model, optimizer, batches(1))[0][0])
    assert (guard.promoted, "promote" in actions(guard), caplog.messages) == (["hot"], False, [])


@pytest.mark.not_simulated("Triton")
@pytest.mark.parametrize("way", ["before", "after", "in place"])
def test_a_compiled_model_is_healed(way):
    torch.compiler.reset()
    model = build(Predictor, LOUD)
    compiled = torch.compile(model, backend="aot_eager")
    guard = protect(compiled if way == "before" else model, optimizer := sgd(model))
    if way == "in place":
        model.compile(backend="aot_eager")
    seen = recipe(model if way == "in place" else compiled, optimizer, batches(6))
    assert (guard.promoted, math.isfinite(seen[-1][0])) == (["hot"], True)


@pytest.mark.parametrize("fault", ["batch", "weights"])
def test_a_loop_that_passes_over_a_step_and_zeroes_after_its_forward(fault):
    model = build(Predictor, batch_norm=True)
    guard, applied = protect(model, optimizer := adam(model)), 0
    for step, batch in enumerate(batches(40, bad=[5] if fault == "batch" else ())):
        if (step, fault) == (5, "weights"):
            model.embed.weight.data[0, 0] = math.nan
        with autocast(BF16):
            loss = F.mse_loss(model(batch["x"]), batch["y"])
        optimizer.zero_grad()
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            applied += 1
            optimizer.step()
    assert (actions(guard), applied) == ((["skip"], 39) if fault == "batch" else (["rollback"], 38))


def test_a_scaler_that_steps_a_wrapper_of_the_protected_optimizer():
    class Wrapper:
        def __init__(self, inner):
            self.param_groups, self.zero_grad = inner.param_groups, inner.zero_grad
            self.step = lambda: inner.step()

    model, scaler = build(Predictor), make_scaler(init_scale=2.0**20)
    guard = protect(model, optimizer := adam(model))
    recipe(model, Wrapper(optimizer), batches(60, bad=[20]), scaler=scaler)
    assert set(actions(guard)) == {"rescale", "skip"}
    assert (scaler.get_scale() > 2**12, error_of(model) < 0.3) == (True, True)


def test_a_count_that_a_hook_keeps_on_a_weight_is_put_back():
    def count(module, *_):
        module.weight.forwards += 1

    model = build(Predictor, LOUD)
    model.hot.weight.forwards = 0
    model.hot.register_forward_hook(count)
    guard = protect(model, optimizer := sgd(model))
    recipe(model, optimizer, batches(3))
    assert (guard.promoted, model.hot.weight.forwards) == (["hot"], 3)


def test_a_wrapper_with_a_state_dict_of_its_own_is_rolled_back():
    class Lookahead(Unhooked):
        def __init__(self, weights):
            super().__init__(weights)
            self.state_dict = lambda: {"base": self.inner.state_dict()}
            self.load_state_dict = lambda state: self.inner.load_state_dict(state["base"])

        def zero_grad(self):
            self.inner.zero_grad()

    model = build(Predictor)
    guard = protect(model, optimizer := Lookahead(model.parameters()))
    recipe(model, optimizer, batches(9), BF16)
    model.embed.weight.data[0, 0] = math.nan
    assert math.isfinite(recipe(model, optimizer, batches(3), BF16)[-1][0])
    assert actions(guard) == ["rollback"]
