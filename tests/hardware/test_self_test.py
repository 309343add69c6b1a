"""The self-test, with real children that really die. The CPU does the arithmetic of an "A100"."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from precision_plugin import probe
from precision_plugin.hardware import launch, machine
from precision_plugin.hardware.facts import Facts
from tests.helpers.devices import A100
from tests.helpers.kit import run_python

# A child imports this before anything else. It counts the children, and spoils one kernel.
SITE = """
import ctypes, os, signal, sys, time
if "precision_plugin.hardware.child" in sys.orig_argv:
    with open({tally!r}, "a") as tally:
        print(os.getpid(), file=tally)
    import torch
    real = torch.nn.functional.conv2d

    def conv2d(x, *args, **kwargs):
        y = real(x, *args, **kwargs)
        if x.dtype in ({dtypes},):
            {fault}
        return y

    torch.nn.functional.conv2d = conv2d
"""
SIGFPE = "signal.raise_signal(signal.SIGFPE)"


class Bench:
    def __init__(self, folder, monkeypatch):
        self.site, self.tally, self.cache = folder / "site", folder / "tally", folder / "cache"
        self.site.mkdir()
        self.tally.touch()
        self.facts = A100
        self.spoil("pass")
        monkeypatch.syspath_prepend(self.site)
        monkeypatch.setenv("XDG_CACHE_HOME", str(self.cache))
        monkeypatch.setattr(
            machine, "visible_devices", lambda _: {torch.device("cpu"): Facts.parse(self.facts)}
        )

    def spoil(self, fault, dtypes="torch.bfloat16"):
        code = SITE.format(tally=str(self.tally), fault=fault, dtypes=dtypes)
        (self.site / "sitecustomize.py").write_text(code)

    @property
    def children(self):
        return [int(pid) for pid in self.tally.read_text().split()]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_a_pass_is_cached_until_a_library_changes(bench):
    first = probe()
    assert (first.dtype, first.warnings) == (torch.bfloat16, [])
    assert "passed the self-test" in first.reasons[0]
    assert (probe(), len(bench.children)) == (first, 1)
    bench.facts = A100 | {"cublas": "12.6.4"}
    assert (probe(), len(bench.children)) == (first, 2)


@pytest.mark.parametrize(
    ("fault", "dtypes", "expect", "why"),
    [
        (SIGFPE, "torch.bfloat16", torch.float16, "'crashed' (SIGFPE in convolution"),
        (SIGFPE, "torch.bfloat16, torch.half", torch.float32, "'crashed' (SIGFPE in convolution"),
        ("y = y * torch.nan", "torch.bfloat16", torch.float16, "'wrong answer' (convolution"),
        ("y.register_hook(lambda g: 2 * g)", "torch.bfloat16", torch.float16, "'wrong answer'"),
        ("torch.empty(2**60)", "torch.bfloat16", torch.bfloat16, "'out of memory'"),
        ("signal.raise_signal(9)", "torch.bfloat16", torch.bfloat16, "'out of memory' (SIGKILL"),
        (SIGFPE, "torch.float32", torch.bfloat16, "'not run' (SIGFPE in fp32 convolution"),
    ],
)
def test_only_a_crash_or_a_wrong_answer_rules_a_dtype_out(bench, fault, dtypes, expect, why):
    bench.spoil(fault, dtypes)
    decision = probe()
    assert decision.dtype == expect
    assert why in decision.warnings[0]
    assert "precision-plugin probe --retest" in decision.warnings[0]


def test_a_child_that_hangs_is_killed_and_the_table_decides(bench, monkeypatch):
    bench.spoil("time.sleep(3600)")
    monkeypatch.setattr(launch, "SECONDS", 10)
    decision = probe()
    assert decision.dtype == torch.bfloat16
    assert "'timed out' (no answer in 10 s" in decision.warnings[0]
    with pytest.raises(ProcessLookupError):
        os.kill(*bench.children, 0)

    bench.spoil("pass")
    monkeypatch.setattr(launch, "SECONDS", 120)
    assert probe() == decision
    for file in bench.cache.rglob("*.json"):  # a time-out is not remembered for long
        os.utime(file, (0, time.time() - 3600))
    assert probe().warnings == []


def test_a_corrupt_cache_is_a_miss(bench):
    expected = probe()
    (file,) = bench.cache.rglob("*.json")
    for damage in (file.read_bytes()[:40], b'\xff\x00[{"dtype": 1}]', b'[{"dtype": "bf16"}]'):
        file.write_bytes(damage)
        assert probe() == expected
    assert len(bench.children) == 4


def test_a_cache_that_cannot_be_written_is_harmless(bench):
    bench.cache.write_text("a file, where a folder should be")
    assert probe().dtype == torch.bfloat16


def test_processes_that_start_at_once_share_one_test(bench):
    script = f"""
import sys, torch
from precision_plugin.hardware.facts import Facts
from precision_plugin.hardware.self_test import with_self_test
sys.path.insert(0, {str(bench.site)!r})
print(with_self_test(Facts.parse({A100!r}), torch.device("cpu")).self_test[0].outcome)
"""
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: run_python("-c", script).stdout, range(3)))
    assert (results, len(bench.children)) == (["passed\n"] * 3, 1)
