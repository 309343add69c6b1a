import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from tests.helpers.entry_points import Task, loader
from tests.helpers.kit import LOUD, batches, build, sgd

pytest.importorskip("jsonargparse")

CONFIG = """\
trainer:
  devices: 1
  max_epochs: 1
  enable_progress_bar: false
  plugins:
    - class_path: precision_plugin.SafeMixedPrecision
      init_args:
"""


class Module(Task):
    def __init__(self):
        model = build(gain=LOUD)
        super().__init__(model, sgd(model))

    def train_dataloader(self):
        return loader(batches(2))


@pytest.fixture
def cli(monkeypatch):
    def run(path):
        monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", str(path)])
        return LightningCLI(Module).trainer

    return run


def config(*lines):
    Path("config.yaml").write_text(CONFIG + "".join(f"        {line}\n" for line in lines))
    return "config.yaml"


@pytest.mark.parametrize("dtype", ["fp16", "16", "16-mixed", "torch.float16"])
def test_yaml(cli, dtype):
    guard = cli(config(f"dtype: {dtype}", "init_scale: 1e2")).precision_plugin.guard
    assert (guard.dtype, guard.loss_scale, guard.promoted) == (torch.half, 100, ["model.hot"])


@pytest.mark.parametrize("rules", ["hot", '["*.hot"]', "[hot, torch.nn.LayerNorm]"])
def test_the_config_that_the_cli_saves_can_be_run_again(cli, rules):
    first = cli(
        config("dtype: fp16", "init_scale: 64", "snapshot_every: null", f"exclude: {rules}")
    )
    guard = cli(Path(first.log_dir, "config.yaml")).precision_plugin.guard
    assert (guard.dtype, guard.loss_scale, guard.incidents) == (torch.half, 64, [])


def test_a_misspelt_setting_is_named(cli, capsys):
    with pytest.raises(SystemExit):
        cli(config("exlude: hot"))
    assert "exlude" in capsys.readouterr().err
