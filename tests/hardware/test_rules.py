"""From facts to a decision."""

import itertools

import pytest
import torch

from precision_plugin import SettingsError, probe
from precision_plugin.hardware.facts import Facts
from precision_plugin.hardware.rules import decide
from precision_plugin.hardware.table import TABLE
from tests.helpers.devices import A100, BAD_H20, CASES, DTYPES, T4, nvidia

PASSED = [{"dtype": dtype, "outcome": "passed", "detail": ""} for dtype in ("bf16", "fp16")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_hardware(case):
    decision = probe(devices=case["devices"])
    assert (decision.dtype, bool(decision.warnings)) == (DTYPES[case["expect"]], case["must_warn"])
    assert decision.reasons


@pytest.mark.parametrize(
    ("device", "expect", "warning"),
    [
        (nvidia("NVIDIA Z9000", [15, 0], torch="3.1", cublas="16.0.0", cudnn=120000), "bf16", None),
        (BAD_H20 | {"device_name": "NVIDIA H20-3e"}, "fp32", "SIGFPE"),
        (BAD_H20 | {"device_name": "NVIDIA GH200 480GB"}, "bf16", None),
        (BAD_H20 | {"cublas": None}, "fp32", "nvidia-cublas-cu12"),
        (BAD_H20 | {"cuda": "12.4"}, "fp32", "LD_LIBRARY_PATH"),
        (BAD_H20 | {"cublas": "12.10.0"}, "bf16", None),
        (BAD_H20 | {"self_test": PASSED}, "fp32", "SIGFPE"),
        (BAD_H20 | {"cublas": "12.4.2"}, "bf16", "precision-plugin probe"),
        (BAD_H20 | {"cublas": "12.4.2", "self_test": PASSED}, "bf16", None),
        (nvidia("GeForce GTX 1650 Ti with Max-Q Design", [7, 5]), "fp32", "NaN"),
        (nvidia("Quadro T2000", [7, 5]), "fp32", "NaN"),
        (nvidia("Quadro RTX 4000", [7, 5]), "fp16", None),
        (nvidia("NVIDIA RTX A2000", [8, 6]), "bf16", None),
        (A100 | {"cublas_mixed": True}, "bf16", "LD_LIBRARY_PATH"),
        (nvidia("NVIDIA H100", [9, 0], torch="2.5.0a0+nv24"), "bf16", "enable_cudnn_sdp"),
        (nvidia("NVIDIA H100", [9, 0], torch="2.5.0", cudnn_sdp_enabled=False), "bf16", None),
        ({"backend": "rocm", "arch": "gfx906:sramecc+:xnack-"}, "fp16", None),
        ({"backend": "cuda", "hip": "7.0", "arch": "gfx950"}, "bf16", None),
        ({"backend": "other", "device_name": "npu"}, "fp32", 'dtype="bf16"'),
    ],
)
def test_the_same_rules_hold_for_other_devices(device, expect, warning):
    decision = probe(devices=[device])
    assert decision.dtype == DTYPES[expect]
    assert warning in " ".join(decision.warnings) if warning else decision.warnings == []


def test_any_two_devices_get_the_lesser_of_their_dtypes_in_either_order():
    alone = [(c["devices"][0], c["expect"]) for c in CASES if len(c["devices"]) == 1]
    for (first, one), (second, other) in itertools.permutations(alone, 2):
        decision = probe(devices=[first, second])
        assert list(DTYPES.values()).index(decision.dtype) >= max(
            map([*DTYPES].index, (one, other))
        )
        assert decision.dtype == probe(devices=[second, first]).dtype
        assert one == other or "must share one dtype" in decision.warnings[-1]


@pytest.mark.parametrize(
    ("device", "dtype", "warning"),
    [
        (T4, torch.bfloat16, "emulated"),
        (BAD_H20, torch.float16, "SIGFPE"),
        (BAD_H20, torch.float32, None),
        (A100, torch.float16, None),
        ({"backend": "cpu"}, torch.float16, None),
    ],
)
def test_an_explicit_dtype_is_honoured_with_a_warning_if_it_is_bad(device, dtype, warning):
    decision = decide([Facts.parse(device)], dtype)
    assert decision.dtype == dtype
    assert warning in decision.warnings[0] if warning else decision.warnings == []


@pytest.mark.parametrize(
    ("capability", "kernels", "runs"),
    [
        ([8, 9], ["sm_80"], True),
        ([12, 0], ["sm_90", "compute_90"], True),
        ([12, 0], ["sm_80", "sm_90"], False),
        ([10, 0], ["compute_90a"], False),
        ([7, 0], ["sm_75", "compute_120"], False),
    ],
)
def test_a_wheel_needs_kernels_for_the_gpu(capability, kernels, runs):
    devices = [nvidia("A GPU", capability, arch_list=kernels)]
    if runs:
        assert probe(devices=devices).warnings == []
    else:
        with pytest.raises(SettingsError, match=r"No dtype will help\. Install a cu12"):
            probe(devices=devices)


def test_every_row_has_a_reason_a_remedy_and_a_source():
    assert all(row.reason and row.remedy and row.source for row in TABLE)


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        ([], "at least one device"),
        (["A100"], r"devices\[0\] must be an object"),
        ([A100, T4 | {"capability": "Turing"}], r"devices\[1\]\.capability"),
        ([A100 | {"cublas": "latest"}], r"\.cublas is 'latest'"),
        ([A100 | {"backend": "cdua"}], r"\.backend.*Did you mean 'cuda'"),
        ([{"backend": "cuda", "capability": [9, 0]}], r"\.device_name is missing"),
        ([A100 | {"device_name": " "}], r"\.device_name is missing"),
        ([{"backend": "cpu", "cpu_flag": []}], r"\.cpu_flag is unknown.*'cpu_flags'"),
        ([A100 | {"self_test": "passed"}], r"\.self_test"),
    ],
)
def test_malformed_facts_name_the_field(devices, cause):
    with pytest.raises(SettingsError, match=cause):
        probe(devices=devices)
