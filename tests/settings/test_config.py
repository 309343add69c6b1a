"""A `safe_precision` block, as people type it."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from precision_plugin import Guard, SafeMixedPrecision, SettingsError, config
from precision_plugin.integrations.accelerate.launcher import config_file, launch_arguments
from precision_plugin.settings import Settings
from tests.helpers.kit import build, sgd


@pytest.fixture
def read(monkeypatch):
    def resolve(contents, name="config.yaml", **keywords):
        Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        monkeypatch.setenv(config.VARIABLE, name)
        return replace(config.resolve(keywords), source="")

    return resolve


CLEAN = (
    "mpirun_config:\n  safe_precision:\n    dtype: bf16\n    init_scale: 10000\n    exclude: [wo]\n"
)


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN,
        CLEAN.replace("bf16", "BF16"),
        CLEAN.replace("bf16", "torch.bfloat16  # as on the A100s"),
        CLEAN.replace("10000", "1e4"),
        CLEAN.replace("10000", "10_000"),
        CLEAN.replace("[wo]", "wo"),
        CLEAN.replace(" [wo]", "\n    - wo"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("mpirun_config", "fsdp_config"),
        "safe_precision: {dtype: bf16, init_scale: 1.0e+4, exclude: wo}",
    ],
)
def test_the_same_block_in_other_spellings(read, contents):
    assert read(contents) == Settings(dtype=torch.bfloat16, init_scale=1e4, exclude=("wo",))


@pytest.mark.parametrize(
    ("block", "expect"),
    [
        ("", {}),
        ("{}", {}),
        ("{dtype: , exclude: , checkpoint_dir: ~}", {}),
        ("{dtype: float16}", {"dtype": torch.half}),
        ("{dtype: no, heal: off}", {"dtype": torch.float32, "heal": False}),
        ("{snapshot_every: no}", {"snapshot_every": None}),
    ],
)
def test_what_yaml_makes_of_plain_words(read, block, expect):
    assert read(f"safe_precision: {block}") == Settings(**expect)


def test_json(read):
    assert not read('{\n\t"safe_precision": {"heal": false}\n}'.encode("utf-8-sig"), "c.json").heal


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("safe_precision: {exlcude: wo}", "Unknown setting 'exlcude'. Did you mean 'exclude'"),
        ("safe_precision: {init_scale: big}", "init_scale='big'"),
        ("a: {safe-precision: {}}", "'safe-precision'. Did you mean 'safe_precision'"),
        ("a:\n  safe_precision:\n  dtype: bf16", "dtype must be indented"),
        ("safe_precision: true", "must hold settings"),
        ("safe_precision: {}\na: {safe_precision: {}}", "2 safe_precision blocks"),
        ("safe_precision:\n  exclude: *.wo", "needs quotes"),
        ("mixed_precision: fp16", "no safe_precision block"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=range(9),
)
def test_a_mistake_names_the_file_and_the_cause(read, contents, cause):
    with pytest.raises(SettingsError, match=rf"(?s)config\.yaml.*{cause}"):
        read(contents)


def test_keywords_win_at_every_entry_point_and_the_log_says_so(read, caplog):
    caplog.set_level(logging.INFO, "precision_plugin")
    read("safe_precision: {dtype: fp16, init_scale: 8, heal: false}")
    guard = Guard(model := build(), sgd(model), init_scale=16)
    assert (guard.dtype, guard.loss_scale) == (torch.half, 16)
    assert "heal=False, init_scale=16.0 (from config.yaml and keywords)" in caplog.messages[0]
    settings = SafeMixedPrecision(heal=True)._settings
    assert (settings.heal, settings.init_scale) == (True, 8)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("python /env/bin/accelerate launch --config_file a.yaml train.py", "a.yaml"),
        (
            "python /env/bin/accelerate-launch --config-file=a.yaml -m precision_plugin t.py",
            "a.yaml",
        ),
        (
            "python -m accelerate.commands.launch --config_file a.yaml t.py --config_file b",
            "a.yaml",
        ),
        ("python /env/bin/accelerate launch --cpu train.py --config_file b.yaml", None),
    ],
)
def test_the_launchers_file_is_told_from_the_scripts(command, file):
    assert config_file(launch_arguments(command.split())) == file
