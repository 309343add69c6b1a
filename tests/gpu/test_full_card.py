"""These fill the card, so nothing else may use it meanwhile."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from precision_plugin import protect
from tests.auditing.test_shadows import watched
from tests.helpers.entry_points import make_accelerator, reset_accelerate
from tests.helpers.kit import actions, assert_same, build

pytestmark = pytest.mark.not_simulated("memory outside torch's cache")


class Wide(nn.Sequential):
    def __init__(self):
        blocks = ([nn.LayerNorm(1024), nn.Linear(1024, 1024), nn.GELU()] for _ in range(16))
        super().__init__(*(layer for block in blocks for layer in block))

    def forward(self, x):
        return (super().forward(x) - 1).float().square().mean()


def loop(x, steps, protected):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    accelerator, model = make_accelerator(mixed_precision="bf16"), build(Wide)
    guard = protect(accelerator) if protected else None
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))
    for step in range(steps):
        start = time.perf_counter()
        accelerator.backward(model(x))
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        print(
            f"Measured: {len(x):,} rows, {protected=}, {step=}: {time.perf_counter() - start:.2f} s"
        )
    reset_accelerate()
    return model, guard


def test_an_accelerate_loop_that_fills_nine_tenths_of_the_card():
    loop(torch.randn(2**14, 1024, device="cuda"), 1, protected=False)
    total = torch.cuda.mem_get_info()[1]
    rows = int(2**14 * 0.91 * total / torch.cuda.max_memory_allocated())
    x = torch.randn(rows, 1024, device="cuda")
    stock, _ = loop(x, 3, protected=False)
    share = torch.cuda.max_memory_allocated() / total
    print(f"Measured: stock's peak is {share:.0%} of the card")
    model, guard = loop(x, 3, protected=True)
    assert actions(guard) == []
    assert_same(model, stock)


def fill_the_card():
    """As a run's activations do. This is hidden from the audit, which would give way."""
    held = []
    with torch._C._DisableTorchDispatch():
        for size in (2**30, 2**25, 2**21):
            while torch.cuda.mem_get_info()[0] > 2 * size:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    return held


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    """A group of one process, on loopback. NCCL takes its memory at the first collective."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("nccl")
def test_the_shadows_make_room_for_the_first_collective():
    x = torch.randn(2**28, device="cuda").bfloat16()
    with watched():
        held = [x * 3, x * 5, x * 7, fill_the_card()]
        dist.all_reduce(held[0])
    assert torch.equal(held[0], x * 3)


def test_what_the_shadows_held_goes_back_to_the_driver():
    x = torch.randn(2**28, device="cuda").bfloat16()
    with watched() as shadow:
        held = [x * 3, fill_the_card()]
        assert shadow.shadows.shrink()
        assert torch.cuda.mem_get_info()[0] >= 2 * held[0].nbytes
