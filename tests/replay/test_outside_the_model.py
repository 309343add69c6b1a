"""What a replay owes to things that are not part of the model."""

import math
import signal

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.optim.swa_utils import AveragedModel

from precision_plugin import Guard, is_replaying, protect
from tests.helpers.entry_points import make_accelerator
from tests.helpers.hub import tiny_llama
from tests.helpers.kit import DEVICE, LOUD, Apply, Predictor, batches, build, sgd

FP16 = {"dtype": "fp16", "init_scale": 16}


def test_a_registered_metric_counts_each_batch_once():
    model, metric = build(Predictor, LOUD), torchmetrics.MeanSquaredError().to(DEVICE)
    guard = Guard(model, sgd(model), **FP16)
    guard.register(metric=metric)

    def loss_fn(batch):
        metric.update(predicted := model(batch["x"]).float(), batch["y"])
        return F.mse_loss(predicted, batch["y"])

    for batch in batches(3):
        guard.step(loss_fn, batch)
    assert (guard.promoted, metric.update_count) == (["hot"], 3)
    assert metric.compute().isfinite()


def test_a_registered_average_gets_the_promotions():
    model, (batch,) = build(gain=LOUD), batches(1)
    guard = Guard(model, sgd(model), **FP16)
    guard.register(ema=(ema := AveragedModel(model)))
    guard.step(model, batch)
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16):
        assert ema(batch).isfinite()


def test_a_generator_in_the_batch_draws_once():
    def loss_of(gain):
        model = build(Predictor, gain)
        batch = batches(1)[0] | {"rng": torch.Generator().manual_seed(0)}

        def loss_fn(batch):
            noise = torch.randn(16, 2, generator=batch["rng"]).to(DEVICE)
            return (model(batch["x"]) * 0 + noise).square().mean()

        return Guard(model, sgd(model), **FP16).step(loss_fn, batch).loss, batch["rng"].get_state()

    torch.testing.assert_close(loss_of(LOUD), loss_of(1), atol=0, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_static_cache_is_rewound_for_a_prepared_model(mode):
    def generate(model):
        prompt = torch.tensor([[5, 6, 7]], device=DEVICE)
        options = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
        with mode():
            return model.eval().generate(prompt, max_new_tokens=6, **options).tolist()

    accelerator = make_accelerator()
    guard = protect(accelerator, dtype="fp16")
    ours = generate(accelerator.prepare(tiny_llama(overflows=True)))
    assert guard.promoted
    assert ours == generate(tiny_llama(overflows=True).to(DEVICE))


def test_a_signal_handler_never_sees_a_trial():
    def interrupt(x):
        if is_replaying():
            signal.raise_signal(signal.SIGUSR1)
        return x

    def handler(*_):
        seen.append(guard.promoted)

    model, seen = build(middle=Apply(interrupt)), []
    guard = Guard(model, sgd(model), **FP16)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        assert math.isnan(guard.step(model, batches(1, bad=[0])[0]).loss)
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen
    assert not any(seen)
