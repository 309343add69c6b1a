"""Snapshots stay within the memory that there is."""

import logging
import math
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from precision_plugin import Guard, RecoveryError
from precision_plugin.base import nested
from precision_plugin.base.ranks import ALONE
from precision_plugin.rollback import memory, sketch
from precision_plugin.rollback.copies import HostCopy
from tests.helpers import no_room
from tests.helpers.kit import actions, adam, assert_same, batches, build, train_stock

MIB = 2**20


def start(**settings):
    """A quarter of a million weights: 1 MiB, and 7 MiB for their snapshots."""
    model = build(middle=None)
    model.middle = nn.Sequential(nn.Linear(16, 8192), nn.Linear(8192, 16)).to(model.hot.weight)
    return model, Guard(model, adam(model), dtype="fp32", **settings)


def train_and_poison(model, guard):
    for batch in batches(7):
        guard.step(model, batch)
    model.hot.weight.data[0, 0] = math.nan
    guard.step(model, batches(1)[0])


def held(guard):
    kept = guard._run.rollback.snapshots._kept
    return [
        t
        for each in kept
        for key in ("model", "optimizers")
        for t in nested.tensors(each.copy.value[key])
    ]


def test_two_snapshots_take_turns_in_the_same_host_memory():
    model, guard = start(snapshot_every=2)
    seen = []
    for batch in batches(20):
        guard.step(model, batch)
        seen.append(held(guard))  # which keeps freed memory from being handed out again
    assert {t.data_ptr() for t in seen[5]} == {t.data_ptr() for t in seen[-1]}
    assert {t.device.type for t in seen[-1]} == {"cpu"}
    assert sum(t.nbytes for t in seen[-1]) == pytest.approx(6 * MIB, rel=0.05)


def test_a_copy_has_the_shape_of_the_state_and_shares_nothing_with_it():
    weight, counts = nn.Parameter(torch.ones(2)), [1, 2]
    live = {"a": OrderedDict(w=weight), "b": (counts, [{3: weight}], {4}), "c": counts}
    copy = HostCopy.take(live, ALONE, memory.in_memory)
    weight.data.zero_(), counts.clear(), live["b"][2].clear()
    held = copy.value["a"]["w"]
    assert copy.value == {"a": OrderedDict(w=held), "b": ([1, 2], [{3: held}], {4}), "c": [1, 2]}
    assert (held.tolist(), held.requires_grad) == ([1, 1], False)
    assert copy.value["c"] is copy.value["b"][0]
    assert list(copy.places) == [path for path, _ in nested.named(live)]


def test_two_paths_that_no_longer_share_a_tensor_do_not_share_its_room():
    shared = torch.zeros(2)
    old = HostCopy.take({"a": shared, "b": shared}, ALONE, memory.in_memory)
    new = HostCopy.take({"a": shared + 1, "b": shared + 2}, ALONE, memory.in_memory, old)
    assert [each.tolist() for each in new.value.values()] == [[1, 1], [2, 2]]


def test_the_first_step_says_what_is_in_force(caplog):
    model, guard = start(snapshot_every=50)
    with caplog.at_level(logging.INFO):
        for batch in batches(3):
            guard.step(model, batch)
    said = "Two snapshots are kept in host memory. A rollback could lose 60 steps."
    assert caplog.messages.count(said) == 1


@pytest.mark.parametrize("free", [13, 7], ids=["and for replays", "alone"])
def test_with_room_for_one_it_keeps_one(monkeypatch, caplog, free):
    monkeypatch.setattr(memory, "free_bytes", lambda: free * MIB)
    model, guard = start()
    train_and_poison(model, guard)
    assert "One snapshot is kept in place of two. A rollback could lose 110 steps" in caplog.text
    assert sum(t.nbytes for t in held(guard)) == pytest.approx(3 * MIB, rel=0.05)
    stock, _ = start()
    assert_same(model, train_stock(stock, adam(stock), batches(4)))


@pytest.mark.parametrize("after", [19, 20, 21])
def test_the_only_one_is_not_overwritten_with_weights_that_have_just_blown_up(monkeypatch, after):
    monkeypatch.setattr(memory, "free_bytes", lambda: 25_000)
    model = build(no_room.Regression)
    watched = no_room.Watched(12, after)
    guard = Guard(model, watched(model), snapshot_every=10, **no_room.SETTINGS)
    losses = [guard.step(model, batch).loss for batch in no_room.data(45)]
    assert guard._run.rollback.snapshots.room.snapshots == 1
    assert (actions(guard).count("rollback"), losses[-1] < 0.1) == (1, True)
    assert watched.went_back_to() == [20 if after > 20 else 12]


def test_with_no_room_and_no_folder_it_says_at_once_that_rollback_is_off(monkeypatch, caplog):
    monkeypatch.setattr(memory, "free_bytes", lambda: 5 * MIB)
    model, guard = start()
    guard.step(model, batches(1)[0])
    assert "snapshots need 7 MiB" in caplog.text
    assert "Rollback is off. Set checkpoint_dir" in caplog.text
    with pytest.raises(RecoveryError, match="no snapshot to go back to: snapshots need 7 MiB"):
        train_and_poison(model, guard)


def test_a_sketch_gives_the_gradient_test_to_within_its_noise(monkeypatch):
    monkeypatch.setattr(sketch, "VALUES", 2**13)
    model, guard = start()
    state, (batch,) = guard._run.state, batches(1)
    taken = sketch.Sketch.take(state)
    before = {name: weight.detach().clone() for name, weight in state.weights().items()}
    model(batch).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * (weight.grad.sign() + torch.randn_like(weight))
    exact = sum((p.grad * (p - before[name])).sum().item() for name, p in state.weights().items())
    estimate = taken.moved_along(state.weights(), dict(state.named_gradients()))
    assert estimate == pytest.approx(exact, rel=0.1)
    assert sum(len(values) for _, values in taken.samples.values()) < 2**14


@pytest.mark.parametrize("settings", [{}, {"snapshot_every": None, "checkpoint_every": 2}])
def test_with_a_folder_they_go_to_the_disk(monkeypatch, caplog, tmp_path, settings):
    monkeypatch.setattr(memory, "free_bytes", lambda: 13 * MIB)
    model, guard = start(checkpoint_dir=tmp_path, **settings)
    train_and_poison(model, guard)
    assert ("They are kept in" in caplog.text) == (not settings)
    large = [t for t in held(guard) if t.nbytes > MIB / 4]
    assert {Path(t.untyped_storage().filename).parent for t in large} == {tmp_path}
    assert (actions(guard), list(tmp_path.glob(".*"))) == (["rollback"], [])
    stock, _ = start()
    assert_same(model, train_stock(stock, adam(stock), batches(4)))


@pytest.mark.parametrize(
    ("listing", "files", "rooms"),
    [
        (
            "0::/job/task",
            {
                "job/task/memory.max": "max",
                "job/task/memory.current": "10",
                "job/memory.max": "1000",
                "job/memory.current": "700",
                "job/memory.stat": "anon 500\ninactive_file 200\n",
            },
            [500],
        ),
        (
            "3:cpu,cpuacct:/docker/1\n2:memory:/docker/1",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "100"},
            [900],
        ),
        ("0::/", {}, []),
        ("2:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, []),
    ],
    ids=["v2, limit on an ancestor", "v1, in a container", "no limit", "v1, no limit"],
)
def test_the_limit_of_a_cgroup(tmp_path, listing, files, rooms):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory.cgroup_room(tmp_path)) == rooms
