"""What stock trains is not refused. It gets what protection is possible, and one warning."""

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from precision_plugin import SafeMixedPrecision, SettingsError, protect
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.plugin import protect_as_built
from tests.helpers.entry_points import (
    Task,
    closure,
    loader,
    make_accelerator,
    make_trainer,
)
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    adam,
    assert_same,
    batches,
    build,
)

on_cpu_only = pytest.mark.skipif(
    DEVICE != "cpu", reason="the simulated device has no scatter or DDP"
)


def said_once(caplog, cause):
    (warning,) = [each.message for each in caplog.records if "not protected" in each.message]
    return cause in warning


def test_fsdp1_gets_its_own_plugin_in_the_dtype_that_was_asked_for(caplog):
    plugin, strategy = SafeMixedPrecision("bf16"), type("OnAnyDevice", (FSDPStrategy,), {})()
    trainer = make_trainer(precision=plugin, strategy=strategy)
    stock = trainer.precision_plugin
    assert (type(stock).__name__, stock.precision) == ("FSDPPrecision", "bf16-mixed")
    assert said_once(caplog, "FSDP1")
    assert plugin.guard.incidents == []


def test_a_lightning_that_lacks_a_private_name_trains_as_stock(caplog, monkeypatch):
    monkeypatch.setattr(compat, "PRIVATE_TRAINER_NAMES", ["fit_loop._gone"])
    model, stock = build(), build()
    for each, precision in [(model, SafeMixedPrecision("bf16")), (stock, "bf16-mixed")]:
        make_trainer(precision=precision).fit(Task(each, adam(each)), loader(batches(3)))
    assert_same(model, stock)
    assert said_once(caplog, "fit_loop._gone")


def test_a_fabric_that_spawns_keeps_its_mixed_precision(caplog):
    plugin = SafeMixedPrecision("bf16")
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn", precision=plugin)
    with fabric.autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.bfloat16
    assert said_once(caplog, "ddp_spawn")


def test_an_unmodified_script_keeps_a_plugin_of_its_own(caplog):
    own = type("Mine", (MixedPrecision,), {})("bf16-mixed", DEVICE)
    protect_as_built(trainer := make_trainer(plugins=[own]), None)
    assert trainer.precision_plugin is own
    assert said_once(caplog, "Mine")


def test_a_stock_plugin_in_an_unmodified_script_gives_the_dtype_and_the_scale():
    stock = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=32))
    protect_as_built(trainer := make_trainer(plugins=[stock]), None)
    trainer.fit(Task(model := build(), adam(model)), loader(batches(1)))
    guard = trainer.precision_plugin.guard
    assert (guard.dtype, guard.loss_scale) == (torch.float16, 32)


def test_an_accelerator_that_cannot_be_protected_is_left_as_it_is(caplog):
    accelerator = make_accelerator()
    accelerator.state._mixed_precision = "fp8"  # which needs a GPU and its packages
    with pytest.raises(SettingsError, match="Did you mean 'dtype'"):
        protect(accelerator, dtpye="bf16")
    stock, guard = type(accelerator), protect(accelerator)
    assert (type(accelerator), accelerator.scaler) == (stock, None)
    assert said_once(caplog, "fp8")
    guard.load_state_dict(guard.state_dict())
    guard.close()


@on_cpu_only
def test_data_parallel_on_one_device_is_healed():
    model = nn.DataParallel(build(gain=LOUD), device_ids=[0])
    guard = closure(model, adam(model), batches(2), dtype="fp16", init_scale=256)
    assert guard.promoted == ["module.hot"]


@on_cpu_only
def test_bf16_weights_that_are_already_inside_ddp_are_compensated(process_group, caplog):
    data = [{key: value.bfloat16() for key, value in batch.items()} for batch in batches(5)]
    model, asked = (DistributedDataParallel(build().bfloat16()) for _ in range(2))
    closure(model, adam(model), data, dtype="bf16")
    closure(asked, adam(asked), data, dtype="bf16", master_weights="compensated")
    assert_same(model, asked)
    assert caplog.text.count("upcast(model) before you wrap it") == 1
