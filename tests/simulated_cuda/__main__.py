"""Run pytest on the simulated device, or say why this machine cannot."""

import subprocess
import sys

from tests.simulated_cuda import library

if (reason := library.obstacle()) is not None:
    print(f"NOT RUN: the simulated CUDA device {reason}.")
    sys.exit(0)
library.build()  # once, and not by each of pytest's workers
command = [sys.executable, "-m", "pytest", "-p", "tests.simulated_cuda.plugin", *sys.argv[1:]]
sys.exit(subprocess.run(command, check=False).returncode)
