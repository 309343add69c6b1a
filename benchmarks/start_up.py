"""Time the first `probe()` of a process, once the cache is warm."""

import statistics
import subprocess
import sys

SCRIPT = """
import time
from precision_plugin import probe
start = time.perf_counter()
probe()
print((time.perf_counter() - start) * 1000)
"""

first, *rest = (float(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(6))
print(
    f"probe(): {first:.1f} ms in the first process, then a median of {statistics.median(rest):.1f}"
)
