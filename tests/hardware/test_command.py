"""`precision-plugin probe`."""

import json
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from precision_plugin import probe
from precision_plugin.cli import main
from tests.helpers.devices import A100, BAD_H20, DTYPES, T4


@pytest.fixture
def command(capsys):
    def run(*arguments, facts=None):
        if facts is not None:
            Path("facts.json").write_bytes(facts)
            arguments += ("--facts", "facts.json")
        main(["probe", *arguments])
        return capsys.readouterr().out

    return run


def encoded(value):
    return json.dumps(value, indent=1).encode()


def test_it_is_installed_as_a_command():
    if not (scripts := entry_points(group="console_scripts", name="precision-plugin")):
        pytest.skip("the package is not installed")
    assert {script.load() for script in scripts} == {main}


def test_what_it_prints_for_this_machine_can_be_read_back(command):
    printed = command("--json")
    assert DTYPES[json.loads(printed)["dtype"]] == probe().dtype
    assert command("--json", facts=printed.encode()) == printed


def test_the_table_has_the_decision_its_reasons_and_the_snippets(command):
    printed = command(facts=encoded([A100, A100, T4]))
    for part in ("2 x cuda", "12.4.5", "Use fp16.", "Tesla T4: bf16 is emulated", "Warning: "):
        assert part in printed
    assert 'SafeMixedPrecision(dtype="fp16")' in printed
    assert 'mixed_precision="fp16"' in printed
    deepspeed = json.loads(printed.rpartition("DeepSpeed")[2])
    assert deepspeed == {"bf16": {"enabled": False}, "fp16": {"enabled": True}}


@pytest.mark.parametrize(
    "facts",
    [
        encoded(BAD_H20),
        encoded({"devices": [BAD_H20]}),
        encoded([BAD_H20]).replace(b"\n", b"\r\n"),
        encoded([BAD_H20]).decode().encode("utf-8-sig"),
        encoded([BAD_H20]).decode().encode("utf-16"),
        encoded([BAD_H20 | {"backend": " CUDA", "capability": 9.0, "cuda": 12.1, "note": "ours"}]),
    ],
)
def test_a_file_as_people_save_it(command, facts):
    assert command("--json", facts=facts) == command("--json", facts=encoded([BAD_H20]))


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        (encoded([A100 | {"capability": [8]}]), "devices[0].capability"),
        (b'[{"backend": "cpu",}]', "not valid JSON"),
        (b"[" * 100_000, "facts.json"),
        (b" " * 17 * 2**20, "over 16 MiB"),
    ],
    ids=["field", "syntax", "depth", "size"],
)
def test_a_malformed_file_is_one_line_that_names_the_cause(command, capsys, facts, cause):
    with pytest.raises(SystemExit, match="1"):
        command(facts=facts)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_name_stays_text(command):
    printed = command(facts=encoded(A100 | {"device_name": "[red]:smile:\x1b[2J"}))
    assert printed.count(r"[red]:smile:\x1b[2J") == 2
