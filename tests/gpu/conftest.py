import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    yield
    gc.collect()
    torch.cuda.empty_cache()  # other processes share the card


@pytest.fixture
def deterministic(monkeypatch):
    """Without this, stock does not repeat its own bits."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
