import inspect
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from precision_plugin import PrecisionError, SafeMixedPrecision, SettingsError
from precision_plugin.settings import NAMES, Settings


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *[("dtype", each, torch.half) for each in (torch.half, 16, "16-mixed", " FP16 ", "half")],
        *[("dtype", each, torch.bfloat16) for each in ("BF16", "torch.bfloat16", "bf16-mixed")],
        *[("dtype", each, torch.float) for each in ("fp32", 32, "32-true", "no")],
        ("dtype", "Auto", None),
        ("heal", "False", False),
        ("master_weights", "yes", True),
        ("init_scale", "1e4", 10_000),
        ("growth_interval", 2e3, 2000),
        ("snapshot_every", "null", None),
        ("exclude", "wo", ("wo",)),
        ("exclude", None, ()),
        ("exclude", torch.nn.LayerNorm, (torch.nn.LayerNorm,)),
        ("checkpoint_dir", "~/good", Path.home() / "good"),
    ],
)
def test_settings_as_people_type_them(name, typed, meant):
    assert getattr(Settings.parse({name: typed}), name) == meant


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"exlude": []}, "Did you mean 'exclude'"),
        ({"dtype": "bf61"}, "Did you mean 'bf16'"),
        ({"dtype": torch.float64}, "dtype=torch.float64"),
        ({"dtype": "16-true"}, "dtype='16-true'"),
        ({"heal": "maybe"}, "true or false"),
        ({"init_scale": 0}, "positive number"),
        ({"init_scale": "nan"}, "positive number"),
        ({"init_scale": True}, "positive number"),
        ({"init_scale": 2, "min_scale": 4}, "below min_scale"),
        ({"growth_interval": 1.5}, "whole number"),
        ({"snapshot_every": 0}, "at least 1"),
        ({"max_skips": -1}, "at least 0"),
        ({"exclude": [3]}, "not int"),
        ({"exclude": torch.nn.ReLU()}, "not ReLU"),
        ({"checkpoint_dir": "s3://bucket/run"}, "local folder"),
        ({"lr_backoff": 2}, "at most 1"),
    ],
)
def test_a_bad_setting_names_its_cause(given, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        Settings.parse(given)
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, PrecisionError)


def test_the_lightning_plugin_spells_out_every_setting():
    parameters = inspect.signature(SafeMixedPrecision).parameters
    assert list(parameters)[:-1] == [
        field.name for field in fields(Settings) if field.name in NAMES
    ]
