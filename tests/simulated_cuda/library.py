"""Compile `device.cpp` against the installed torch, without importing it."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMPILER = os.environ.get("CXX") or "g++"


def obstacle():
    """Say why the device cannot be simulated here, if it cannot."""
    if sys.platform != "linux":
        return "needs Linux"
    if any(TORCH.glob("lib/libc10_cuda.*")) or any(TORCH.glob("lib/libc10_hip.*")):
        return "needs a CPU build of torch, and this one has a cuda device of its own"
    if shutil.which(COMPILER) is None:
        return f"needs a C++ compiler, and there is no {COMPILER}"
    return None


def build():
    """Return the library's path. It takes about a minute the first time, and is then cached."""
    inputs = SOURCE.read_bytes() + bytes(TORCH) + (TORCH / "version.py").read_bytes()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "precision-plugin")
    target = cache / f"simulated-cuda-{hashlib.sha256(inputs).hexdigest()[:12]}.so"
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{TORCH}/include"]
        links = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run([COMPILER, *options, SOURCE, "-o", unfinished, *links], check=True)
        unfinished.rename(target)
    return target
