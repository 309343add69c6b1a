"""Try each half dtype on a device, in a process that is allowed to die.

It runs matmul, convolution and attention, forward and backward, against fp32. On CUDA that includes
the shapes that are known to crash. A dtype that the user has named is not tested.

    passed                              changes nothing, and does not clear a known-bad version
    crashed, wrong answer               rules the dtype out, with a warning
    timed out, out of memory, not run   warns. The table decides, and it is tried again later
"""

import logging
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from precision_plugin.hardware import cache, launch
from precision_plugin.hardware.facts import Facts, SelfTestResult, Trial, read_trials
from precision_plugin.hardware.table import HALF

_REVISION = 1
"""Raise this when `child.py` gains a check, so that cached passes are not trusted."""

_FAULTS = ("SIGFPE", "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGTRAP")
_FIRST_WINDOWS_FAULT = 0xC0000000


def with_self_test(facts: Facts, device: torch.device, retest: bool = False) -> Facts:
    """Add the results for this kind of device and these libraries, testing `device` if needed."""
    kind = replace(facts, cudnn_sdp_enabled=None)  # the child has its own switches
    trials = cache.remembered(
        ["self-test", _REVISION, kind.to_dict(), _driver()],
        lambda: [trial._asdict() for trial in _run(device)],
        read_trials,
        lasts=lambda found: all(trial.outcome.conclusive for trial in found),
        refresh=retest,
    )
    return replace(facts, self_test=trials)


def _run(device: torch.device) -> list[Trial]:
    logging.getLogger("precision_plugin").info("Testing half precision on %s, once.", device)
    trials: list[Trial] = []
    while waiting := HALF[len(trials) :]:
        ended = launch.run_child("test", str(device), *waiting)
        finished = read_trials(each for each in ended.reports if "outcome" in each)
        trials += finished
        waiting = waiting[len(finished) :]
        if waiting and all(trial.outcome is SelfTestResult.PASSED for trial in finished):
            outcome, detail = _post_mortem(ended)
            # A crash may be this dtype's alone. Anything else would only happen again.
            affected = waiting[:1] if outcome is SelfTestResult.CRASHED else waiting
            trials += [Trial(dtype, outcome, detail) for dtype in affected]
    return trials


def _post_mortem(ended: launch.Ended) -> tuple[SelfTestResult, str]:
    """Say how a child ended before it had a result. Only a fault in a half kernel is a crash."""
    last = ended.reports[-1] if ended.reports else {}
    during = f"in {last['running']}" if "running" in last else "while starting"
    if ended.code is None:
        return SelfTestResult.TIMED_OUT, f"no answer in {launch.SECONDS} s, {during}"
    cause = next((each.name for each in signal.Signals if each == -ended.code), None)
    if cause == "SIGKILL":
        return SelfTestResult.OUT_OF_MEMORY, f"SIGKILL {during}, as when the host runs out"
    faulted = cause in _FAULTS or ended.code >= _FIRST_WINDOWS_FAULT
    detail = f"{cause or f'exit status {ended.code}'} {during}"
    if faulted and last.get("in_half"):
        return SelfTestResult.CRASHED, detail
    return SelfTestResult.NOT_RUN, f"{detail}: {ended.last_error}" if ended.last_error else detail


def _driver() -> str:
    for module in ("nvidia", "amdgpu"):
        with suppress(OSError):
            return Path("/sys/module", module, "version").read_text()
    return ""
