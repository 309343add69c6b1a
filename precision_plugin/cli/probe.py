"""`precision-plugin probe`."""

import json
import re
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from precision_plugin.errors import SettingsError
from precision_plugin.hardware.facts import Facts
from precision_plugin.hardware.probe import examine_machine, parse_all
from precision_plugin.hardware.rules import decide
from precision_plugin.settings import DTYPE_NAMES

_LARGEST_FILE = 16 * 2**20


def run(facts_file: Path | None, retest: bool, as_json: bool) -> None:
    devices = examine_machine(retest) if facts_file is None else _read(facts_file)
    decision = decide(devices)
    dtype = DTYPE_NAMES[decision.dtype]
    report = {
        "dtype": dtype,
        "reasons": decision.reasons,
        "warnings": decision.warnings,
        "snippets": _snippets(dtype),
        "devices": [device.to_dict() for device in devices],
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, devices)


def _read(path: Path) -> list[Facts]:
    """Read what `--json` printed, a list of devices, or one device."""
    try:
        with path.open("rb") as file:
            contents = file.read(_LARGEST_FILE + 1)
        if len(contents) > _LARGEST_FILE:
            raise ValueError("it is over 16 MiB, which is too large for a facts file.")
        given = json.loads(contents, parse_float=str)  # version 2.10 is not 2.1
        return parse_all(given.get("devices", [given]) if isinstance(given, dict) else given)
    except json.JSONDecodeError as error:
        raise SettingsError(f"{path} is not valid JSON: {error}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: {error}") from error


def _snippets(dtype: str) -> dict[str, str]:
    return {
        "Lightning": f'Trainer(precision=SafeMixedPrecision(dtype="{dtype}"))',
        "Accelerate": f'Accelerator(mixed_precision="{"no" if dtype == "fp32" else dtype}")',
        "DeepSpeed": json.dumps({half: {"enabled": half == dtype} for half in ("bf16", "fp16")}),
    }


def _show(report: dict[str, Any], devices: list[Facts]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for kind in dict.fromkeys(devices):
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column(f"{devices.count(kind)} x {kind.backend}")
        table.add_column(_printable(kind.name), overflow="fold")
        for name, value in kind.to_dict().items():
            if name not in ("backend", "device_name", "self_test"):
                table.add_row(name, _cell(name, value))
        for trial in kind.self_test:
            table.add_row(
                f"{trial.dtype} self-test", _printable(f"{trial.outcome}: {trial.detail}")
            )
        console.print(table)
    lines = [f"Use {report['dtype']}.", *(f"  {reason}" for reason in report["reasons"])]
    for warning in report["warnings"]:
        lines += ["", f"Warning: {warning}"]
    lines += ["", *(f"{name:12}{snippet}" for name, snippet in report["snippets"].items())]
    print(*map(_printable, lines), sep="\n")  # not wrapped, so that it can be pasted


def _cell(name: str, value: Any) -> str:
    separator = "." if name == "capability" else " "
    return _printable(separator.join(map(str, value)) if isinstance(value, tuple) else str(value))


def _printable(text: str) -> str:
    """A facts file must not be able to send control codes to the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)
