import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from precision_plugin.integrations.torch_loop import interception
from tests.helpers.pair import Pair

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.register_profile("search", derandomize=False, deadline=None, max_examples=400)
settings.load_profile("seeded")

collect_ignore = ["libraries"]  # unless it is named, as by `make test-libraries`


def pytest_addoption(parser):
    parser.addoption(
        "--queued", action="store_true", help="give two ranks collectives that only queue"
    )
    parser.addoption("--compiles", action="store_true", help="run the tests with that mark too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiles") and not item.config.getoption("compiles"):
        pytest.skip("needs --compiles")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Keep the probe out of the user's cache, and the model hub in it."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(usual / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
    gc.collect()  # so that guards left open give their summaries while the output is captured


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PRECISION_PLUGIN_CONFIG", raising=False)
    torch.manual_seed(0)
    np.random.seed(1)


@pytest.fixture(autouse=True)
def _autocast_left_as_found():
    """Fail the test that leaks autocast's state, and keep that state from the tests after it."""

    def state():
        return {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
        }

    found = state()
    yield
    left = state()
    for kind, (enabled, dtype) in found.items():
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)
    assert left == found


@pytest.fixture(autouse=True)
def _loops_closed():
    """A loop's guard that a test has left open would keep torch patched for the next."""
    yield
    for link in list(interception._loops):
        if (loop := link()) is not None:
            loop.close()


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    """A group of one process, on loopback."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def queued_pair():
    started = Pair(is_queued=True)
    yield started
    started.stop()


@pytest.fixture(scope="session")
def pair(request):
    started = Pair(is_queued=request.config.getoption("queued"))
    yield started
    started.stop()


@pytest.fixture
def simulated():
    """The counters of the simulated GPU: its memory, its limit and the host's waits."""
    if (device := sys.modules.get("tests.simulated_cuda.device")) is None:
        pytest.skip("needs the simulated CUDA device")
    gc.collect()
    yield device.counters
    device.counters.limit = 0
