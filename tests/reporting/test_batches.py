"""The first failing batches."""

from collections import UserDict
from types import SimpleNamespace

import pytest
import torch

from precision_plugin import Guard, audit
from precision_plugin.reporting.batches import MAX_BYTES, MAX_FILES
from tests.helpers.kit import Predictor, actions, batches, build, sgd
from tests.helpers.rows import trained


def saved(folder):
    paths = sorted((folder / "batches").iterdir())
    return [torch.load(path, weights_only=True) for path in paths]


def test_the_first_few_are_saved_as_they_were_and_a_restart_adds_none(tmp_path):
    data = batches(MAX_FILES + 3, bad=range(1, 100))
    trained(data, log_dir=tmp_path)
    trained(batches(1, bad=[0]), log_dir=tmp_path)
    files = saved(tmp_path)
    assert [file["step"] for file in files] == list(range(1, MAX_FILES + 1))
    expected = [{f"batch[{key!r}]": tensor.cpu() for key, tensor in data[1].items()}]
    torch.testing.assert_close(files[0]["micro_batches"], expected, equal_nan=True, atol=0, rtol=0)


def test_a_view_is_saved_without_its_storage(tmp_path):
    (batch,) = batches(1, bad=[0])
    trained([batch | {"ids": torch.arange(1_000_000)[5:8]}], log_dir=tmp_path)
    assert saved(tmp_path)[0]["micro_batches"][0]["batch['ids']"].tolist() == [5, 6, 7]
    assert (tmp_path / "batches/step-0-rank-0.pt").stat().st_size < 10_000


def test_the_cap_covers_all_files_and_small_fields_are_still_kept(tmp_path):
    image = torch.zeros(1, dtype=torch.uint8).expand(MAX_BYTES * 2 // 3)
    trained([{"image": image} | batch for batch in batches(2, bad=[0, 1])], log_dir=tmp_path)
    first, second = saved(tmp_path)
    assert first["left_out"] == []
    assert set(second["micro_batches"][0]) == {"batch['x']", "batch['y']"}
    assert second["left_out"][0].startswith("batch['image']: no room for torch.uint8")
    assert sum(path.stat().st_size for path in (tmp_path / "batches").iterdir()) < MAX_BYTES


class Tagged(torch.Tensor):
    pass


def test_unusual_tensors_do_not_spoil_the_file(tmp_path):
    (batch,) = batches(1, bad=[0])
    batch |= {"tagged": torch.ones(2).as_subclass(Tagged), "graph": torch.eye(3).to_sparse()}
    assert actions(trained([batch], log_dir=tmp_path)) == ["skip"]
    (file,) = saved(tmp_path)
    assert file["micro_batches"][0]["batch['tagged']"].tolist() == [1, 1]
    assert file["left_out"] == ["batch['graph']: not a dense local tensor"]


def test_a_saved_batch_keeps_its_structure_and_can_be_audited(tmp_path):
    model, (batch,) = build(gain=3e5), batches(1)
    extra = SimpleNamespace(ids=(torch.arange(2), [3, "four"]), opener=open)

    def loss_fn(batch):
        return model({"x": batch.pop("x"), "y": batch["y"]})

    guard = Guard(model, sgd(model, 0), dtype="fp16", init_scale=1, log_dir=tmp_path)
    guard.step(loss_fn, UserDict(batch | {"extra": extra}))
    (kept,) = saved(tmp_path)[0]["batches"]
    assert kept.pop("extra")["ids"][1] == [3, "four"]
    fresh = build(gain=3e5).cpu()
    assert audit(fresh, fresh, kept, dtype="fp16").exclude == guard.promoted


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_model_call_is_saved_with_its_arguments(tmp_path, by_keyword):
    model, x = build(Predictor), batches(1, bad=[0])[0]["x"]
    guard = Guard(model, sgd(model), dtype="fp16", log_dir=tmp_path)
    with guard.autocast():
        model(x=x) if by_keyword else model(x)
    expected = [{"x": x.cpu()} if by_keyword else x.cpu()]
    torch.testing.assert_close(saved(tmp_path)[0]["batches"], expected, equal_nan=True)
