"""The pytest plugin that runs a session on the simulated device."""

import pytest

from tests.simulated_cuda import device  # noqa: F401


def pytest_report_header():
    return "device: a simulated GPU, with the CPU's kernels"


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("not_simulated")) is not None:
        pytest.skip(f"the simulated device has no {mark.args[0]}")
