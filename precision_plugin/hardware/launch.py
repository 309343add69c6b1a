"""Run `child.py` in a fresh interpreter, whose death or hang cannot harm this one."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

SECONDS = 120
MARK = "precision-plugin:"
"""Starts each line that the child means for us. Libraries print too."""


class Ended(NamedTuple):
    """How a child process ended, and what it reported."""

    code: int | None
    """The exit status, or None if it was stopped for taking too long."""
    reports: list[Any]
    last_error: str


def run_child(*arguments: str) -> Ended:
    command = [sys.executable, "-P", "-m", "precision_plugin.hardware.child", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipe, out, err = subprocess.PIPE, b"", b""
    try:
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        return Ended(1, [], str(error))
    try:
        with suppress(subprocess.TimeoutExpired):
            out, err = child.communicate(timeout=SECONDS)
    finally:
        if (code := child.poll()) is None:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # one stuck in the driver cannot be killed
                out, err = child.communicate(timeout=5)
    lines = out.decode(errors="replace").splitlines()
    reports = [json.loads(line.partition(MARK)[2]) for line in lines if MARK in line]
    return Ended(code, reports, err.decode(errors="replace").strip().rpartition("\n")[2])
