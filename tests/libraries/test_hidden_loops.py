"""Libraries that keep the loop, or its scaler, to themselves. Each gets the one line."""

import ignite.engine
import monai
import pytest
import timm
import torch
import torch.nn.functional as F

from precision_plugin import protect
from tests.helpers.kit import DEVICE, adam
from tests.helpers.libraries import SCALING, Fit, assert_as_stock
from tests.helpers.programs import DTYPES


def images(classes):
    """Each is brighter for a later class."""
    labels = torch.randint(classes, (24, 4))
    return [(torch.randn(4, 3, 8, 8) + each.view(4, 1, 1, 1), each) for each in labels]


def begin(fit, model, hot, gain):
    """`hot` is a convolution, whose gain the norm after it hides."""
    model.to(DEVICE).get_submodule(hot).weight.data *= gain
    fit.count_calls(model)
    optimizer = adam(model)
    if fit.protected:
        fit.guard = protect(model, optimizer)
    return optimizer


def by_timm(fit, gain=1):
    model = timm.create_model("test_resnet", num_classes=3, drop_rate=0.1)
    optimizer, scaler = begin(fit, model, "conv1.0", gain), timm.utils.NativeScaler(DEVICE)
    scaler.load_state_dict(fit.scaler.state_dict())
    fit.scaler = scaler._scaler
    for index, (x, y) in enumerate(images(3)):
        with torch.autocast(DEVICE, DTYPES[fit.dtype]):
            loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)) / 2
        scaler(loss, optimizer, 1.0, parameters=model.parameters(), need_update=index % 2)
        if index % 2:
            optimizer.zero_grad()
    return fit.ending(model, optimizer)


def by_ignite(fit, gain=1):
    """Its own steps autocast only on a GPU, so elsewhere the block is opened around them."""
    model = timm.create_model("test_resnet", num_classes=3, drop_rate=0.1)
    optimizer = begin(fit, model, "conv1.0", gain)
    step = ignite.engine.supervised_training_step_amp(
        model,
        optimizer,
        F.cross_entropy,
        DEVICE,
        scaler=fit.scaler,
        model_fn=torch.autocast(DEVICE, DTYPES[fit.dtype])(lambda model, x: model(x).float()),
    )
    ignite.engine.Engine(step).run(images(3))
    return fit.ending(model, optimizer)


def by_monai(fit, gain=1):
    model = monai.networks.nets.UNet(2, 3, 1, (4, 8), (2,), dropout=0.1)
    optimizer = begin(fit, model, "model.0.conv", gain)
    data = [{"image": x, "label": (x[:, :1] > 1).float()} for x, _ in images(3)]

    class Inferer(monai.inferers.SimpleInferer):
        __call__ = torch.autocast(DEVICE, DTYPES[fit.dtype])(monai.inferers.SimpleInferer.__call__)

    dice = monai.losses.DiceLoss(sigmoid=True)
    trainer = monai.engines.SupervisedTrainer(
        torch.device(DEVICE),
        1,
        data,
        model,
        optimizer,
        lambda output, label: dice(output.float(), label),
        epoch_length=len(data),
        inferer=Inferer(),
        amp=True,
    )
    # `run` would make a scaler for a GPU.
    trainer.add_event_handler(
        ignite.engine.Events.STARTED, lambda: setattr(trainer, "scaler", fit.scaler)
    )
    trainer.run()
    return fit.ending(model, optimizer)


LOOPS = {by_timm: "conv1.0", by_ignite: "conv1.0", by_monai: "model.0.conv"}
pytestmark = pytest.mark.parametrize("train", LOOPS)


def test_a_healthy_run_is_stocks(train):
    assert_as_stock(train, "fp16")


def test_an_overflow_is_healed(train):
    stock = train(Fit("fp16", protected=False), gain=1e5)
    assert not stock["optimizer state"]
    ours = train(fit := Fit("fp16", protected=True), gain=1e5)
    fit.guard.close()
    assert any(LOOPS[train].startswith(name) for name in fit.guard.promoted)
    assert "" not in fit.guard.promoted
    assert all(each.isfinite().all() for each in ours["weights and buffers"].values())
    assert any(state["exp_avg"].any() for state in ours["optimizer state"].values())
    assert ours["scale"] < SCALING["init_scale"]
