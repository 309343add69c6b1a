"""From facts to a decision. Pure: nothing here touches a device."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from precision_plugin.errors import SettingsError
from precision_plugin.hardware.facts import Facts, SelfTestResult, Trial
from precision_plugin.hardware.table import TABLE, Effect, Row
from precision_plugin.settings import DTYPE_NAMES

_BEST_FIRST = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_JETSON = {53, 62, 72, 87}


@dataclass(frozen=True)
class Decision:
    """The dtype that `probe` chooses, and why."""

    dtype: torch.dtype
    reasons: list[str]
    warnings: list[str]
    """Each says what to run or set."""


def decide(
    devices: Iterable[Facts],
    requested: torch.dtype | None = None,
    preferred: torch.dtype | None = None,
) -> Decision:
    """Return the best dtype that all the devices can run, or honour the one requested.

    A `preferred` one counts as requested, unless it is known to break.
    """
    rows = {device: _rows_for(device) for device in devices}
    warnings = []
    if preferred and not requested:
        wish = DTYPE_NAMES[preferred]
        if any(r.effect is Effect.BREAKS and wish in r.dtypes for f in rows.values() for r in f):
            warnings.append(f'{wish} was asked for, but breaks here. To insist: dtype="{wish}"')
        else:
            requested = preferred
    best = {device: _best(found) for device, found in rows.items()}
    name = DTYPE_NAMES[requested] if requested else _best([r for f in rows.values() for r in f])
    passed_over = [] if requested else list(_BEST_FIRST)[: list(_BEST_FIRST).index(name)]
    reasons = [f"dtype was set to {name}."] if requested else []
    for device, found in rows.items():
        warnings += _check_kernels(device, must_work=requested is None)
        if not requested and name != "fp32":
            tested = any(
                t.dtype == name and t.outcome is SelfTestResult.PASSED for t in device.self_test
            )
            proof = ", and passed the self-test" if tested else ""
            reasons.append(f"{device.name} runs {name} natively{proof}.")
        for row in found:
            decisive = row.effect is not Effect.RISKS and set(row.dtypes) & set(passed_over)
            if decisive:
                reasons.append(f"{device.name}: {row.reason}")
            # Half precision is asked of a CPU on purpose, to try things out.
            in_use = name in row.dtypes and (device.backend, row.effect) != ("cpu", Effect.LACKS)
            if in_use or (decisive and row.effect is Effect.BREAKS):
                warnings.append(f"{device.name}: {row.reason} {row.remedy} Source: {row.source}")
    if not requested and (held_back := [d for d in best if best[d] != name]):
        alone = ", ".join(dict.fromkeys(f"{d.name} could run {best[d]}" for d in held_back))
        warnings.append(
            f"The devices differ, and must share one dtype: {name}. Alone, {alone}. "
            "To use one kind only, set CUDA_VISIBLE_DEVICES or ask the scheduler for it."
        )
    return Decision(_BEST_FIRST[name], list(dict.fromkeys(reasons)), list(dict.fromkeys(warnings)))


def has_half(devices: Iterable[Facts]) -> bool:
    """Whether there is a half dtype that all the devices can run."""
    return _best([row for device in devices for row in _rows_for(device)]) != "fp32"


def _best(rows: Sequence[Row]) -> str:
    ruled_out = {dtype for row in rows if row.effect is not Effect.RISKS for dtype in row.dtypes}
    return next(name for name in _BEST_FIRST if name not in ruled_out)


def _rows_for(device: Facts) -> list[Row]:
    """A self-test can add to the table but never clears it: a job has died at step 999."""
    known = [row for row in TABLE if row.backend == device.backend and row.when(device)]
    return known + [
        _row_of(t, device) for t in device.self_test if t.outcome is not SelfTestResult.PASSED
    ]


def _row_of(trial: Trial, device: Facts) -> Row:
    failed = trial.outcome.rules_out
    advice = "Upgrade torch or the driver, then" if failed else "That rules nothing out. Later,"
    return Row(
        backend=device.backend,
        when=lambda _: True,
        effect=Effect.BREAKS if failed else Effect.RISKS,
        dtypes=(trial.dtype,),
        reason=f"the {trial.dtype} self-test ended in '{trial.outcome}' ({trial.detail}).",
        remedy=f"{advice} run `precision-plugin probe --retest`.",
        source="the self-test",
    )


def _check_kernels(device: Facts, must_work: bool) -> list[str]:
    """No dtype helps a wheel that has no kernels for the GPU, though CUDA seems available."""
    if device.backend != "cuda" or not device.arch_list or not device.capability:
        return []
    major, minor = device.capability
    ran = any(trial.outcome is SelfTestResult.PASSED for trial in device.self_test)
    if ran or any(_runs(code, 10 * major + minor) for code in device.arch_list):
        return []
    build = "cu128 or later" if major >= 10 else "cu126"
    message = (
        f"{device.name} has compute capability {major}.{minor}, and this torch has kernels only "
        f"for {', '.join(device.arch_list)}. No dtype will help. Install a "
        f"{'JetPack' if 10 * major + minor in _JETSON else build} build of torch."
    )
    if must_work:
        raise SettingsError(message)
    return [message]


def _runs(code: str, gpu: int) -> bool:
    """Machine code runs on later minors of its major, and PTX on any later GPU."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", code)):
        return True  # a kind of code that we do not know may well run
    kind, built, suffix = match[1], int(match[2]), match[3]
    if suffix == "a" or (kind == "sm" and _JETSON & {built, gpu}):
        return built == gpu
    portable = kind == "compute" and not suffix
    thor = (built, gpu) == (101, 110)  # it was renumbered
    return thor or (built <= gpu and (portable or built // 10 == gpu // 10))
