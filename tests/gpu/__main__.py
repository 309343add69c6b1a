"""Check this GPU within ten minutes, with no network, and write one page of results."""

import sys
from pathlib import Path

import torch

from tests.gpu.checks import CHECKS, run_all

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA GPU here, so nothing was run.")
page = Path("gpu-results.md")
passed = run_all(CHECKS, page)
print(f"The results are in {page}, and all the output is in {page.with_suffix('.log')}.")
sys.exit(not passed)
