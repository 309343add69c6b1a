"""Rank 0 speaks and writes the log, and each rank saves its own batch."""

import torch
import torch.distributed as dist

from precision_plugin import Guard
from tests.helpers.jobs import FAULTY, data_of, ddp, momentum, new_model
from tests.helpers.rows import FP16, rows


def _train(folder):
    model = ddp(new_model())
    guard = Guard(model, momentum(model), log_dir=folder, **FP16)
    for batch in data_of(dist.get_rank(), "skip"):
        guard.step(model, batch)
    guard.close()


def test_one_log_and_a_batch_from_each_rank(pair, tmp_path):
    pair(_train, tmp_path)
    assert [log.count("After 12 steps: 1 skip.") for log in pair.logs] == [1, 0]
    kinds = [row["type"] for row in rows(tmp_path) if row["type"] != "span"]
    assert kinds == ["start", "headroom", "incident", "end"]
    for rank in range(2):
        file = torch.load(tmp_path / f"batches/step-{FAULTY}-rank-{rank}.pt", weights_only=True)
        assert file["micro_batches"][0]["batch['x']"].isnan().any() == (rank == 1)
