"""Run each benchmark that needs no download, in a process of its own."""

import subprocess
import sys
from pathlib import Path

for name in (
    "gradient_pass",
    "step_time",
    "healing",
    "compensation",
    "generation",
    "memory",
    "growth",
    "start_up",
    "report_time",
    "divergence",
    "bursts",
    "false_alarms",
    "headroom",
):
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
