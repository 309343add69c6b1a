"""The script behind `make gpu`."""

import time

import torch

from tests.gpu import checks
from tests.gpu.checks import CHECKS, ROOT, TO_STOP, Check, run_all


def test_the_list_fits_in_ten_minutes_and_leaves_out_no_test():
    assert sum(check.seconds for check in CHECKS) <= 590
    files = {ROOT / each for check in CHECKS for each in check.arguments if each.endswith(".py")}
    assert all(file.exists() for file in files)
    left_out = {file.stem for file in set(ROOT.glob("tests/gpu/test_*.py")) - files}
    needing_the_simulated_device = {"test_memory", "test_going_back"}
    assert left_out == {"test_checks", *needing_the_simulated_device}


def test_the_commands_take_their_arguments(simulated, tmp_path):
    """The probe runs on the CPU. A benchmark reads its arguments as on a GPU, and stops at help."""
    start = (
        "import runpy, sys, tests.simulated_cuda.device; sys.path.append('benchmarks');"
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    commands = [each for each in CHECKS if "pytest" not in each.arguments and each.arguments[1:]]
    listed = [
        Check(title, 120, ["-c", start, *given, "--help"] if given[0].endswith(".py") else given)
        for title, _, given in commands
    ]
    page = tmp_path / "results.md"
    assert run_all(listed, page), page.read_text()
    assert [each for each in ("Accelerator(", "--cases") if each not in page.read_text()] == []


def test_it_goes_on_after_a_failure_a_crash_and_a_hang(simulated, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_PLUGINS", "tests.simulated_cuda.plugin")
    page, start = tmp_path / "results.md", time.monotonic()
    listed = [
        Check("Hangs", TO_STOP + 1, ["-c", "import time; print('so far'); time.sleep(600)"]),
        Check("Fails", 30, ["-c", "raise ValueError('wrong answer')"]),
        Check("Crashes", 30, ["-c", "import os; os.kill(os.getpid(), 9)"]),
        Check("Works", 300, [*checks.tests("cuda"), "-k", "keeps_the_dropout_mask"]),
    ]
    assert not run_all(listed, page)
    assert time.monotonic() - start < 400
    text = page.read_text()
    rows = ["| Hangs | OUT OF TIME |", "| Fails | FAILED |", "| Crashes | FAILED |"]
    rows += ["| Works | passed |", "so far", "ValueError: wrong answer", "1 passed"]
    assert [each for each in [*rows, "Simulated GPU", torch.__version__] if each not in text] == []
