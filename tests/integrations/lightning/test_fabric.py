import csv

import lightning
import lightning_fabric
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.loggers import CSVLogger

from tests.helpers.entry_points import fp16
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Predictor,
    actions,
    assert_same,
    batches,
    build,
    sgd,
    train_stock,
)


def start(namespace=lightning, **options):
    fabric = namespace.Fabric(accelerator=DEVICE, devices=1, **options)
    model = fabric.setup_module(build(Predictor, gain=LOUD))
    return fabric, model, fabric.setup_optimizers(sgd(model))


def train(fabric, model, optimizer, data):
    applied = []
    for batch in data:
        optimizer.zero_grad()
        fabric.backward(F.mse_loss(model(batch["x"]), batch["y"]))
        applied.append(optimizer.step().applied)
    return applied


@pytest.mark.parametrize("namespace", [lightning, lightning_fabric])
@pytest.mark.parametrize("spelling", ["precision", "plugins"])
def test_each_spelling_heals_and_skips_in_each_namespace(namespace, spelling):
    fabric, model, optimizer = start(namespace, **{spelling: (plugin := fp16())})
    assert train(fabric, model, optimizer, batches(3, bad=[1])) == [True, False, True]
    reference = build(gain=LOUD)
    assert_same(model, train_stock(reference, sgd(reference), batches(3)[::2]), tolerance=2e-3)
    assert plugin.guard.promoted == ["hot"]


def test_the_guard_is_saved_and_loaded_with_the_rest():
    fabric, model, optimizer = start(precision=(plugin := fp16()))
    train(fabric, model, optimizer, batches(1))
    fabric.save("last.ckpt", {"model": model, "guard": plugin.guard})
    fabric, model, optimizer = start(precision=(plugin := fp16()))
    fabric.load("last.ckpt", {"model": model, "guard": plugin.guard})
    train(fabric, model, optimizer, batches(1))
    assert (plugin.guard.promoted, actions(plugin.guard)) == (["hot"], [])


def test_the_logger_gets_the_scale_and_the_counts(tmp_path):
    logger = CSVLogger(tmp_path)
    train(*start(precision=fp16(), loggers=logger), batches(3, bad=[2]))
    logger.save()
    with open(logger.experiment.metrics_file_path) as file:
        *_, last = csv.DictReader(file)
    assert [float(last[f"precision/{key}"]) for key in ("loss_scale", "skips")] == [256, 1]


def test_evaluation_before_any_optimizer_is_healed():
    fabric = lightning.Fabric(accelerator=DEVICE, devices=1, precision=fp16())
    with torch.no_grad():
        assert fabric.setup(build(Predictor, gain=LOUD))(batches(1)[0]["x"]).isfinite().all()
