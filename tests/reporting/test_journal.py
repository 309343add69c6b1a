"""`incidents.jsonl`."""

import logging
import math
import pickle
import tracemalloc
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from precision_plugin import Guard, SafeMixedPrecision
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.reporting.reader import read
from precision_plugin.settings import Settings
from tests.helpers import entry_points
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import LOUD, actions, batches, build, sgd
from tests.helpers.rows import FP16, rows, trained

CHOICE = {"dtype": "fp16", "hardware": [], "reasons": [], "warnings": []}


def opened(folder, default_dir=None):
    log = IncidentLog()
    log.open(Settings(log_dir=folder), default_dir, CHOICE, rank=0)
    return log


@pytest.mark.parametrize("train", entry_points.ALL)
def test_every_entry_point_writes_the_whole_record(train, tmp_path):
    model = build(gain=LOUD).half()
    guard = train(model, sgd(model), batches(5, bad=[3]), log_dir=tmp_path / "run", **FP16)
    guard.close()
    start, *_, end = rows(tmp_path / "run")
    assert (start["format"], start["dtype"], start["settings"]["init_scale"]) == (1, "fp16", 256)
    assert end == {"type": "end", "step": 5, "promoted": guard.promoted}
    assert len(rows(tmp_path / "run", "end")) == 1
    recorded = [row["action"] for row in rows(tmp_path / "run", "incident")]
    assert recorded == actions(guard) == ["upcast", "promote", "skip"]
    assert [span["step"] for span in rows(tmp_path / "run", "span")] == [0, 1, 2, 4]
    assert list((tmp_path / "run/batches").iterdir())


def test_the_history_holds_what_the_steps_returned(tmp_path):
    model = build()
    guard = Guard(model, sgd(model), log_dir=tmp_path, **FP16)
    results = [guard.step(model, batch) for batch in batches(3)]
    for span, result in zip(rows(tmp_path, "span"), results, strict=True):
        assert span["loss"] == pytest.approx([result.loss] * 3)
        assert span["grad_norm"] == pytest.approx([result.grad_norm] * 3)
        assert span["scale"] == [256] * 3


def test_lightning_defaults_to_its_run_folder_and_saves_no_batch_there(tmp_path):
    model = build()
    trainer = make_trainer(precision=SafeMixedPrecision(**FP16), logger=CSVLogger(tmp_path))
    trainer.fit(Task(model, sgd(model)), loader(batches(3, bad=[1])))
    folder = tmp_path / "lightning_logs/version_0"
    assert [row["field"] for row in rows(folder, "incident")] == ["batch['x']"]
    assert not (folder / "batches").exists()


def test_with_no_local_folder_nothing_is_written(tmp_path):
    trained(batches(2, bad=[1])).close()
    opened(None, default_dir="s3://bucket/run").close(0, [])
    assert list(tmp_path.iterdir()) == []


def test_a_long_history_is_thin_and_keeps_its_spikes(tmp_path):
    log = opened(tmp_path)
    for step in range(1_000_000):
        log.note_step(step, 99.0 if step == 876_543 else 1.0, 256.0, 0.0 if step == 7777 else 2.0)
    log.close(1_000_000, [])
    spans = rows(tmp_path, "span")
    assert len(spans) < 2000
    assert sum(span["count"] for span in spans) == 1_000_000
    (spike,) = [span for span in spans if span["loss"][2] == 99]
    (dip,) = [span for span in spans if span["grad_norm"][0] == 0]
    assert spike["step"] <= 876_543 <= spike["last"]
    assert dip["step"] <= 7777 <= dip["last"]


def test_memory_stays_flat_with_nowhere_to_write(caplog):
    caplog.set_level(logging.ERROR, "precision_plugin")
    log, sizes = opened(None), []
    tracemalloc.start()
    for step in range(10**6, 10**6 + 24_000):
        log.note_step(step, 1.0, 1.0, 1.0)
        log.record(step, "skip", f"a new cause: {chr(step - 10**6 + 256)}")
        if step % 12_000 == 3999:
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < 1.2 * sizes[0]


def test_values_that_json_lacks_are_kept_as_strings(tmp_path):
    log = opened(tmp_path)
    log.note_step(1000, math.nan, 1.0, 1.0)
    log.note_step(1001, 2.0, 1.0, math.inf)
    log.close(1002, [])
    (span,) = rows(tmp_path, "span")
    assert (span["loss"], span["grad_norm"]) == ([2, "nan", 2], [1, "inf", "inf"])


def test_a_span_ends_where_the_steps_go_back(tmp_path):
    log = opened(tmp_path)
    for step in (5000, 5001, 3, 4):
        log.note_step(step, 1.0, 1.0, 1.0)
    log.close(5, [])
    assert [(row["step"], row["last"]) for row in rows(tmp_path, "span")] == [(5000, 5001), (3, 4)]


def test_a_resume_appends_after_a_line_that_was_cut_off(tmp_path):
    first = trained(batches(3), build(gain=LOUD), log_dir=tmp_path)
    first.close()
    path = tmp_path / "incidents.jsonl"
    path.write_bytes(cut := path.read_bytes()[:-9])
    model = build(gain=LOUD)
    second = trained([], model, log_dir=tmp_path)
    second.load_state_dict(first.state_dict())
    second.step(model, batches(1)[0])
    assert path.read_bytes().startswith(cut + b'\n{"type": "start"')
    run = read(path)
    assert (len(run.starts), run.steps, run.damaged_lines) == (2, 4, 1)
    assert run.promotions["hot"].first == 0


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_a_folder_that_takes_nothing_is_harmless_and_said_once(fault, caplog, tmp_path):
    folder = tmp_path / "run"
    if fault == "unwritable":
        folder.touch()
    elif Path("/dev/full").exists():
        folder.mkdir()
        (folder / "incidents.jsonl").symlink_to("/dev/full")
    else:
        pytest.skip("needs /dev/full")
    guard = trained(batches(5, bad=[1, 2]), log_dir=folder)
    guard.close()
    assert actions(guard) == ["skip", "skip"]
    assert caplog.text.count("could not be written") == 1
    assert "precision-plugin report" not in caplog.text


def test_rows_wait_until_the_folder_can_be_written(tmp_path):
    (folder := tmp_path / "run").touch()
    log = opened(folder)
    log.note_step(0, 1.0, 1.0, 1.0)
    folder.unlink()
    log.close(1, [])
    assert [row["type"] for row in rows(folder)] == ["start", "span", "end"]


def test_a_pickled_log_carries_on(tmp_path):
    log = IncidentLog()
    log.record(0, "upcast", "in the main process")
    log = pickle.loads(pickle.dumps(log))
    log.open(Settings(log_dir=tmp_path), None, CHOICE, rank=0)
    log.record(0, "skip", "in a worker")
    log.close(1, [])
    log = pickle.loads(pickle.dumps(log))
    log.close(1, [])
    assert [row["type"] for row in rows(tmp_path)] == ["start", "incident", "incident", "end"]
    assert log.counts == {"upcast": 1, "skip": 1}
