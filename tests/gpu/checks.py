"""The checks of `make gpu`. Each has a process of its own, since a GPU fault outlasts a test."""

import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
TO_STOP = 5
"""Of a check's seconds, those in which pytest may say what it had found when it was stopped."""
_LINES_EACH = 30
_PACKAGES = ("triton", "lightning", "accelerate", "transformers")
_PYTEST_SUMMARY = re.compile(r"FAILED |ERROR |SKIPPED |Measured: |.* in \d+\.\d+s")


class Check(NamedTuple):
    title: str
    seconds: float
    """It may also use what the checks before it have left over."""
    arguments: Sequence[str]
    """Python's."""


def tests(*names: str) -> list[str]:
    files = [f"tests/gpu/test_{name}.py" for name in names]
    options = ["--durations=3", "-p", "no:cacheprovider"]
    return ["-m", "pytest", "-q", "-rfEsP", "--tb=short", *options, *files]


def step_time(*cases: str) -> list[str]:
    return ["benchmarks/step_time.py", "--steps", "100", "--cases", *cases]


PROBE = ["-c", "from precision_plugin.cli import main; main()", "probe", "--retest"]
"""The `precision-plugin` command, which a clone has not installed."""

# The seconds are from an H100, where a process took 7 s to start and more to import frameworks.
CHECKS = [
    Check("The probe", 35, PROBE),
    Check("Healing, snapshots and FSDP2", 100, tests("cuda", "fsdp2")),
    Check("ResNet-50 and GPT-2 beside stock, bit for bit", 95, tests("beside_stock")),
    Check("Their step times", 95, step_time("gpt", "resnet", "accelerate")),
    Check("The audit beside fused attention and cuDNN", 60, tests("audited_kernels")),
    Check("A full card", 60, tests("full_card")),
    Check("The audit's time at long contexts", 22, ["benchmarks/long_context.py"]),
    Check("The compensated kernel", 35, tests("compensation")),
    Check("Its time", 30, ["benchmarks/compensation.py"]),
    Check("CUDA graphs, RNNs and offloaded weights", 55, tests("graphs_and_offload", "rnn")),
]


def run_all(checks: Sequence[Check], page: Path) -> bool:
    """Run every check, and return whether all passed. The page is written after each."""
    table, details, log = ["| Check | Result | Seconds |", "|---|---|---|"], [], []
    machine, deadline, passed = _machine(), time.monotonic(), True
    print(machine, flush=True)
    for check in checks:
        start, deadline = time.monotonic(), deadline + check.seconds
        result, output = _run(check.arguments, deadline - start - TO_STOP)
        passed &= result == "passed"
        table.append(f"| {check.title} | {result} | {time.monotonic() - start:.0f} |")
        print(table[-1], flush=True)
        details.append(f"## {check.title}\n\n```text\n{_digest(check, output)}\n```")
        log.append(f"$ python {' '.join(check.arguments)}\n{output}")
        parts = ["# precision-plugin on a GPU", machine, "\n".join(table), *details]
        page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        page.with_suffix(".log").write_text("\n".join(log), encoding="utf-8")
    return passed


def _run(arguments: Sequence[str], seconds: float) -> tuple[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "COLUMNS": "160"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | own,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
            stdin=subprocess.DEVNULL,
        )
        try:
            result = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            result = "OUT OF TIME"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(TO_STOP)
        finally:
            with suppress(ProcessLookupError):  # its children may hold the card too
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return result, output.read()


def _digest(check: Check, output: str) -> str:
    lines = output.strip().splitlines()
    if "pytest" in check.arguments:
        lines = [*filter(_PYTEST_SUMMARY.match, lines)] or lines
    left_out = [f"({len(lines) - _LINES_EACH} more lines are in the log)"]
    return "\n".join(left_out * (len(lines) > _LINES_EACH) + lines[-_LINES_EACH:])


def _machine() -> str:
    card = torch.cuda.get_device_properties(0)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    versions |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return (
        f"{card.name}, {card.total_memory / 2**30:.0f} GiB, compute capability "
        f"{card.major}.{card.minor}, with {os.cpu_count()} CPU cores ({platform.machine()}).\n"
        f"precision-plugin {project['version']}, "
        + ", ".join(f"{name} {version}" for name, version in versions.items() if version)
        + "."
    )
