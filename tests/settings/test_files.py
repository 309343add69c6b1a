"""Config files open as DeepSpeed opens them, and paths as a shell reads them."""

from pathlib import Path

import pytest

from precision_plugin import SettingsError, config
from precision_plugin.settings import Settings


def read(name, text):
    Path(name).write_text(text)
    return config.read_block(name)


@pytest.mark.parametrize(
    "text",
    [
        '{\n // a comment\n "safe_precision": {"heal": false,},\n}',
        '{\n # a comment\n /* another */ "safe_precision": {"heal": false}\n}',
        "{\n safe_precision: {\n heal: false\n }\n}",
    ],
)
@pytest.mark.parametrize("name", ["ds.json", "DS.JSON", "ds.hjson"])
def test_json_as_deepspeed_accepts_it(name, text):
    assert read(name, text) == read(name, '{"safe_precision": {"heal": false}}') is not None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"safe_precision": {"heal": true, "heal": false}}', "'heal' appears 2 times"),
        ('{"safe_precision": {} /* never closed', ""),
        ("[" * 100_000, ""),
    ],
    ids=range(3),
)
def test_bad_json_is_refused_by_name(text, cause):
    with pytest.raises(SettingsError, match=rf"ds\.json.*{cause}"):
        read("ds.json", text)


def test_paths_expand_the_home_folder_and_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SCRATCH", "/scratch")
    Path("run.yaml").write_text("safe_precision: {checkpoint_dir: '${SCRATCH}/a', log_dir: ~/b}")
    monkeypatch.setenv(config.VARIABLE, "$HOME/run.yaml")
    settings = config.resolve({})
    assert (settings.checkpoint_dir, settings.log_dir) == (Path("/scratch/a"), tmp_path / "b")


def test_a_variable_that_is_not_set_is_refused(monkeypatch):
    monkeypatch.delenv("SCRATCH", raising=False)
    with pytest.raises(SettingsError, match=r"\$SCRATCH is not set"):
        Settings.parse({"checkpoint_dir": "$SCRATCH/a"})


def test_an_ordinary_alias_works():
    aliased = read("a.yaml", "names: &names [wo]\nsafe_precision: {exclude: *names}")
    assert aliased == read("a.yaml", "safe_precision: {exclude: [wo]}")


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_that_stand_for_gigabytes_are_refused(level):
    lines = ["a0: &a0 {x: y}"]
    lines += [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    with pytest.raises(SettingsError, match="aliases written out it is over 2 MiB"):
        read("a.yaml", "\n".join(lines))


def test_an_alias_that_holds_itself_is_refused():
    with pytest.raises(SettingsError, match=r"a\.yaml"):
        read("a.yaml", "safe_precision: &loop {exclude: *loop}")
