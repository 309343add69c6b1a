"""A healthy run with no logger leaves no file, and a run that learned nothing says so."""

import logging

import pytest
from lightning.pytorch.loggers import CSVLogger

from precision_plugin import SafeMixedPrecision
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.settings import Settings
from tests.helpers import entry_points
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import actions, batches, build, sgd
from tests.helpers.rows import FP16, rows, trained

CHOICE = {"dtype": "fp16", "hardware": [], "reasons": [], "warnings": []}
each_trainer = pytest.mark.parametrize("train", [entry_points.automatic, entry_points.hf_trainer])


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@each_trainer
def test_a_healthy_run_with_no_logger_writes_no_file(train, tmp_path, caplog):
    caplog.set_level(logging.INFO, "precision_plugin")
    model = build()
    guard = train(model, sgd(model), batches(3), dtype="fp16", init_scale=2**17)
    assert (set(actions(guard)), files(tmp_path)) == ({"rescale"}, [])
    assert "After 3 steps" in caplog.text
    assert "precision-plugin report" not in caplog.text


@each_trainer
def test_the_first_repair_brings_the_whole_record(train, tmp_path):
    model = build()
    train(model, sgd(model), batches(4, bad=[2]), **FP16)
    (path,) = files(tmp_path)
    kinds = [row["type"] for row in rows(path.parent)]
    assert kinds == ["start", "headroom", "span", "span", "incident", "span", "end"]


def test_a_healthy_run_with_a_logger_is_recorded_beside_it(tmp_path):
    model = build()
    trainer = make_trainer(precision=SafeMixedPrecision(**FP16), logger=CSVLogger(tmp_path))
    trainer.fit(Task(model, sgd(model)), loader(batches(2)))
    assert len(rows(tmp_path / "lightning_logs/version_0", "span")) == 2


def test_a_late_repair_loses_no_history_and_a_resumed_run_adds_to_it(tmp_path):
    log = IncidentLog()
    log.open(Settings(), str(tmp_path), CHOICE, rank=0, has_logger=False)
    for step in range(100_000):
        log.note_step(step, 1.0, 1.0, 1.0)
    log.record(100_000, "skip", "a bad batch")
    log.close(100_001, [])
    assert sum(span["count"] for span in rows(tmp_path, "span")) == 100_000
    assert len(rows(tmp_path, "incident")) == 1
    log.open(Settings(), str(tmp_path), CHOICE, rank=0, has_logger=False)
    log.close(100_001, [])
    assert len(rows(tmp_path, "start")) == 2


@pytest.mark.parametrize(("bad", "errors"), [([0, 1, 2], 1), ([0, 2], 0)])
def test_a_run_that_ends_with_no_step_applied_logs_an_error(bad, errors, caplog):
    trained(batches(3, bad=bad)).close()
    said = [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]
    assert ["No step was applied" in text for text in said] == [True] * errors
