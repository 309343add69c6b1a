"""Read the blocks of code in the README and the manual, and run their commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.helpers.kit import ROOT
from tests.helpers.pair import environment


def text_of(page):
    return (ROOT / page if page == "README.md" else ROOT / "docs" / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text_of(page))


def shell(command, cwd="."):
    """Run it as typed, with this environment's programs, and with launchers kept on loopback."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | environment() | {"PATH": path, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        ["sh", "-ec", command], cwd=cwd, env=variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result


def loss_fell(output):
    first, last = map(float, re.search(r"loss ([\d.]+) -> ([\d.]+)", output).groups())
    return last < 0.9 * first


def without_figures(message):
    """Measured values differ a little from one processor to another. Line numbers stay."""
    return re.sub(r"\d+[.,]\d+", "#", message)
