"""An ordinary Accelerate loop, after `protect`."""

import copy
import inspect
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import AutocastKwargs, GradScalerKwargs, ProjectConfiguration
from torch import nn

from precision_plugin import SettingsError, protect
from precision_plugin.hardware import machine
from precision_plugin.hardware.facts import Facts
from precision_plugin.integrations.accelerate import compat
from tests.helpers.devices import A100, BAD_H20
from tests.helpers.entry_points import make_accelerator
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Predictor,
    actions,
    adam,
    assert_same,
    batches,
    build,
    output_dtypes,
    sgd,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}


def start(model, make_optimizer=adam, options=None, **settings):
    accelerator = make_accelerator(**(options or {}))
    guard = protect(accelerator, **FP16 | settings)
    return accelerator, guard, *accelerator.prepare(model, make_optimizer(model))


def train(accelerator, model, optimizer, data):
    for batch in data:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", compat.PRIVATE_NAMES)
def test_accelerate_still_has_the_private_name(name):
    assert getattr(make_accelerator(), name) == []


@pytest.mark.parametrize(
    ("given", "device", "dtype", "expect"),
    [
        ("fp16", A100, "auto", "fp16"),
        ("no", A100, "auto", "no"),
        ("no", A100, "probe", "bf16"),
        ("fp16", A100, "probe", "bf16"),
        ("fp16", A100, "fp32", "no"),
        ("bf16", BAD_H20, "auto", "no"),
    ],
)
def test_the_stock_entry_is_honoured_unless_it_breaks(given, device, dtype, expect, monkeypatch):
    monkeypatch.setattr(machine, "read_facts", lambda _: Facts.parse(device))
    monkeypatch.setattr("precision_plugin.hardware.probe.with_self_test", lambda facts, *_: facts)
    accelerator = make_accelerator(mixed_precision=given)
    guard = protect(accelerator, dtype=dtype)
    assert accelerator.mixed_precision == compat.PRECISIONS[guard.dtype] == expect


def test_the_options_of_the_stock_scaler_are_taken_over():
    accelerator = make_accelerator(kwargs_handlers=[GradScalerKwargs(init_scale=8)])
    assert protect(accelerator, dtype="fp16").loss_scale == accelerator.scaler.get_scale() == 8


def test_every_way_of_calling_the_model_computes_in_half_and_returns_fp32():
    model, x = build(Predictor, gain=LOUD), batches(1)[0]["x"]
    signature = inspect.signature(model.forward)
    accelerator, guard, model, _ = start(model)
    seen = output_dtypes(model.head)
    with torch.no_grad():
        expected = model(x)
        with accelerator.autocast():
            inside = model(x)
        others = [model.forward(x), copy.deepcopy(model)(x), accelerator.unwrap_model(model)(x)]
    assert (seen[""], expected.dtype, guard.promoted) == (torch.half, torch.float32, ["hot"])
    assert all(torch.equal(each, expected) for each in (inside, *others))
    assert inspect.signature(model.forward) == signature
    with accelerator.autocast(), accelerator.autocast(AutocastKwargs(enabled=False)):
        assert (x @ x.T).dtype == torch.float32


@pytest.mark.parametrize("how", ["unwrap", "close"])
def test_the_model_can_be_had_back_in_plain_fp32(how):
    accelerator, guard, model, _ = start(build(Predictor), exclude="" if how == "close" else "hot")
    x = batches(1)[0]["x"]
    as_saved = build(Predictor) if how == "close" else model  # stock's pickle has no autocast
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), as_saved(x))
    guard.close() if how == "close" else accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert not {"forward", "_compiled_call_impl"} & vars(model).keys()
    assert torch.equal(model(x), build(Predictor)(x))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_skip_shows_and_holds_the_scheduler_back_with_fused_adam(dtype):
    model = build()
    accelerator, _, model, optimizer = start(model, lambda m: adam(m, fused=True), dtype=dtype)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    skipped = []
    for batch in batches(3, bad=[1]):
        train(accelerator, model, optimizer, [batch])
        scheduler.step()
        skipped.append(accelerator.optimizer_step_was_skipped)
    assert (skipped, scheduler.get_last_lr()) == ([False, True, False], [0.0025])


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_holds_the_scheduler_back_where_it_does_in_stock(fused):
    def run(protected):
        accelerator, model = make_accelerator(mixed_precision="fp16"), build()
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler(DEVICE, 2.0**19)
        if protected:
            protect(accelerator, init_scale=2.0**19)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer := adam(model, fused=fused), 1, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        for batch in batches(8):
            train(accelerator, model, optimizer, [batch])
            scheduler.step()
        assert accelerator.scaler.get_scale() < 2.0**19
        return model

    assert_same(run(True), run(False))


def test_two_optimizers_share_one_backward_and_one_clip():
    accelerator, model, stock = make_accelerator(), build(), build()
    protect(accelerator, **FP16)
    body = nn.ModuleList([model.embed, model.hot, model.norm])
    optimizers = accelerator.prepare(sgd(body), sgd(model.head))
    model = accelerator.prepare(model)
    for batch in batches(3):
        accelerator.backward(model(batch))
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, train_stock(stock, sgd(stock), batches(3), torch.half, clip=0.5))


class Steep(nn.Module):
    """Finite going forward. In half, its gradient is not."""

    def forward(self, x):
        return x + 1e-7 * (x * 0 + 1e-8).sqrt()


@pytest.mark.parametrize(
    ("fault", "action", "promoted"),
    [
        ("forward", "promote", ["model_2.hot"]),
        ("backward", "promote", ["middle"]),
        ("batch", "skip", []),
        ("weights", "rollback", []),
    ],
)
def test_with_the_loss_outside_two_models_under_accumulation(fault, action, promoted):
    first = build(Predictor, middle=Steep() if fault == "backward" else None)
    second = build(Predictor, gain=LOUD if fault == "forward" else 1)
    accelerator = make_accelerator(gradient_accumulation_steps=2)
    guard = protect(accelerator, exclude="model_2.norm", **FP16)
    first = accelerator.prepare(first)
    second, optimizer = accelerator.prepare(second, adam(nn.ModuleList([first, second])))
    losses = []
    for index, batch in enumerate(batches(80, bad=[21] if fault == "batch" else [])):
        if (fault, index) == ("weights", 21):
            first.hot.weight.data[0, 0] = math.nan
        with accelerator.accumulate(first, second):
            loss = F.mse_loss(second(first(batch["x"]).repeat(1, 2)), batch["y"])
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_([*first.parameters(), *second.parameters()], 1)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert (action in actions(guard), guard.promoted, guard.loss_scale) == (True, promoted, 256)
    assert losses[-1] < losses[0] / 5


def test_an_exclude_rule_that_matches_no_model_is_an_error_before_the_first_step():
    accelerator, _, model, optimizer = start(build(), exclude="hott")
    with pytest.raises(SettingsError, match=r"'hott' matches no module.*'hot'"):
        train(accelerator, model, optimizer, batches(1))


def test_a_saved_state_goes_on_as_if_unbroken():
    accelerator, first, whole, optimizer = start(build(gain=LOUD).half(), growth_interval=4)
    train(accelerator, whole, optimizer, batches(3))
    accelerator.save_state("state")
    train(accelerator, whole, optimizer, batches(3))
    accelerator, second, model, optimizer = start(build(gain=LOUD).half(), growth_interval=4)
    accelerator.load_state("state")
    assert second.promoted == ["hot"]
    train(accelerator, model, optimizer, batches(3))
    assert_same(model, whole)
    assert second.state_dict() == first.state_dict()


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_states_move_both_ways_between_this_and_stock(dtype):
    def stock(scale):
        accelerator, model = make_accelerator(mixed_precision=dtype), build()
        if dtype == "fp16":  # as on a GPU
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler(DEVICE, scale)
        return accelerator, *accelerator.prepare(model, adam(model))

    train(*(unbroken := stock(64)), batches(2) * 3)
    train(*(before := stock(64)), batches(2))
    before[0].save_state("first")
    accelerator, guard, model, optimizer = start(build(), dtype=dtype)
    accelerator.load_state("first")
    assert guard.loss_scale == (64 if dtype == "fp16" else 1)
    train(accelerator, model, optimizer, batches(2))
    accelerator.save_state("second")
    (after := stock(2))[0].load_state("second")
    train(*after, batches(2))
    assert_same(after[1], unbroken[1])
    assert dtype == "bf16" or after[0].scaler.get_scale() == 64


@pytest.mark.parametrize(
    ("factor", "divergence", "kept"),
    [(math.nan, "warn", ["1"]), (1e6, "warn", ["0", "1"]), (1e6, "rollback", ["1"])],
)
def test_a_good_state_is_not_traded_for_a_damaged_one(factor, divergence, kept):
    project = ProjectConfiguration(".", automatic_checkpoint_naming=True, total_limit=1)
    options = {"project_config": project}
    accelerator, _, model, optimizer = start(build(), options=options, divergence=divergence)
    train(accelerator, model, optimizer, batches(5))
    accelerator.save_state()
    model.head.weight.data *= factor
    accelerator.save_state()
    assert sorted(path.name[-1] for path in Path("checkpoints").iterdir()) == kept
    accelerator.load_state(f"checkpoints/checkpoint_{kept[0]}")
    assert model.head.weight.abs().max() < 1


def test_the_guards_own_checkpoints():
    settings = {"checkpoint_dir": "good", "checkpoint_every": 4}
    accelerator, _, whole, optimizer = start(build(gain=LOUD), **settings)
    train(accelerator, whole, optimizer, batches(7))
    accelerator.end_training()
    accelerator, guard, model, optimizer = start(build(gain=LOUD), **settings)
    train(accelerator, model, optimizer, batches(7)[guard.resume() :])
    assert_same(model, whole)


def test_a_model_that_accelerate_compiles():
    options = {"dynamo_backend": "aot_eager"}
    accelerator, guard, model, optimizer = start(build(gain=LOUD), sgd, options)
    train(accelerator, model, optimizer, batches(3))
    stock = build(gain=LOUD)
    assert guard.promoted == ["hot"]
    assert_same(model._orig_mod, train_stock(stock, sgd(stock), batches(3)), 1e-2)


def test_after_free_memory_the_same_guard_serves_a_new_model():
    accelerator, guard, model, optimizer = start(build(gain=LOUD))
    train(accelerator, model, optimizer, batches(2))
    accelerator.free_memory()
    assert guard.promoted == []
    model = build(gain=LOUD)
    train(accelerator, *accelerator.prepare(model, adam(model)), batches(2))
    assert guard.promoted == ["hot"]


def test_protect_at_the_wrong_time_says_what_to_do():
    accelerator = make_accelerator()
    accelerator.prepare(build())
    with pytest.raises(SettingsError, match=r"too late.*before prepare\(\)"):
        protect(accelerator)
    protect(accelerator := make_accelerator())
    with pytest.raises(SettingsError, match=r"already been called.*Keep the guard"):
        protect(accelerator)
    with pytest.raises(SettingsError, match=r"not SGD.*protect\(model, optimizer\)"):
        protect(sgd(build()))
