"""`precision-plugin report`."""

import json
import os
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from torch import nn

from precision_plugin import SafeMixedPrecision
from precision_plugin.cli import main
from precision_plugin.reporting import chart
from precision_plugin.reporting.reader import SPAN_WIDTH, read
from tests.helpers.entry_points import Task, automatic, loader, make_trainer
from tests.helpers.kit import LOUD, ROOT, actions, batches, build, sgd
from tests.helpers.rows import rows, trained

STORED = ROOT / "tests/stored/log-1"


class Page(HTMLParser):
    """Runs the command, and keeps what a browser would make of the result."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        main(["report", str(run), "-o", "page.html"])
        self.feed(Path("page.html").read_text("utf-8"))
        self.text = " ".join(self.texts)
        (self.snippet,) = [text for text in self.texts if text.startswith("SafeMixedPrecision(")]

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def write(folder, *more, stored=slice(1)):
    """Write a log that begins as the stored one does."""
    lines = [json.dumps(row) + "\n" for row in (*rows(STORED)[stored], *more)]
    (folder / "incidents.jsonl").write_text("".join(lines))
    return folder


def span(step, loss=(1, 1, 1)):
    figures = {"loss": loss, "scale": [4, 4, 4], "grad_norm": [0, 1, 2]}
    return {"type": "span", "step": step, "last": step, "count": 1, **figures}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        main(["report", *map(str, arguments)])
    return capsys.readouterr().err


def test_format_1_still_opens_whole():
    run = read(STORED / "incidents.jsonl")
    assert (run.steps, run.ended, run.damaged_lines) == (10, True, 0)
    expected = {"upcast": [0], "promote": [0], "rescale": [0], "skip": [2, 4], "rollback": [8]}
    assert run.marks == expected
    spans = np.reshape(run.spans, (-1, SPAN_WIDTH))
    assert spans[:, 0].tolist() == [0, 1, 3, 5, 6, 7, 8, 9]
    assert spans[1].tolist() == [1, 1, 1, *[1.1429276] * 3, *[16384] * 3, *[2.8800495] * 3]
    page = Page(STORED)
    for text in ("Loss scale", "Gradient norm", "AMD EPYC", "dtype was set to fp16.", "2 to 4"):
        assert text in page.text
    assert "addmm (446,994 in fp32; the limit is 65,504) at kit.py:38" in page.text
    assert all(link.startswith("#") for link in page.links)


def test_the_pasted_settings_start_a_run_that_needs_no_promotion():
    plugin = eval(Page(STORED).snippet, {"SafeMixedPrecision": SafeMixedPrecision})
    model = build(gain=LOUD)
    make_trainer(precision=plugin).fit(Task(model, sgd(model)), loader(batches(2)))
    assert set(actions(plugin.guard)) == {"rescale"}
    assert plugin._settings.exclude == ("LayerNorm", "model.hot")


def test_names_and_messages_stay_text(tmp_path):
    name = '</pre><script>alert("$\\x$")</script>{{ 7 + 7 }}é'
    model = build(gain=LOUD)
    hot, model.hot = model.hot, nn.Sequential()
    model.hot.add_module(name, hot)
    trained(batches(2), model, log_dir=tmp_path / "<i>run").close()
    page = Page(tmp_path / "<i>run")
    assert not page.tags & {"script", "i"}
    assert f"hot.{name} overflowed fp16" in page.text
    assert eval(page.snippet, {"SafeMixedPrecision": dict})["exclude"] == [f"hot.{name}"]


def test_a_log_cut_off_anywhere_after_its_first_line_is_read(tmp_path):
    whole, path = (STORED / "incidents.jsonl").read_bytes(), tmp_path / "incidents.jsonl"
    for end in range(whole.index(b"\n"), len(whole), 7):
        path.write_bytes(whole[:end])
        assert read(path).damaged_lines == (b"\n" not in whole[end - 1 : end + 1])
    path.write_bytes(whole[:-9])
    page = Page(path)
    assert "1 line that could not be read" in page.text
    assert "The log has no end" in page.text
    assert '"model.hot"' in page.snippet


def test_odd_rows_are_counted_and_unknown_kinds_passed_over(tmp_path):
    odd = [[], {"type": "span"}, span(2, [1, 2]), span(3, [1, None, 2]), span("nan"), span(1e999)]
    odd.append(rows(STORED, "incident")[0] | {"message": 7})
    write(tmp_path, span(0, ["nan", "nan", "inf"]), {"type": "from a later release"}, *odd)
    assert "7 lines that could not be read" in Page(tmp_path).text


def test_a_log_with_no_steps(tmp_path):
    assert "No step has been recorded" in Page(write(tmp_path)).text


def test_promotions_that_did_not_last_are_not_pasted(tmp_path):
    rolled_back = write(tmp_path, {"type": "end", "step": 10, "promoted": []}, stored=slice(-1))
    assert "model.hot" not in Page(rolled_back).snippet
    killed = write(tmp_path, {"type": "promoted", "step": 8, "promoted": ["a"]}, stored=slice(-1))
    assert list(read(killed / "incidents.jsonl").promotions) == ["a"]
    started_afresh = write(tmp_path, rows(STORED)[0], span(0), stored=slice(None))
    page = Page(started_afresh)
    assert "model.hot" not in page.snippet
    assert "Training started 2 times" in page.text


def test_a_long_log_gives_a_small_page_that_shows_its_spike(tmp_path, monkeypatch):
    skip = rows(STORED, "incident")[3]
    spans = [span(step, (1, 1, 50 if step == 12_345 else 1)) for step in range(20_000)]
    skips = [skip | {"step": step, "field": f"batch[{step}]"} for step in range(5000)]
    figures = []
    monkeypatch.setattr(chart, "Figure", lambda **o: figures.append(Figure(**o)) or figures[0])
    assert "4,800 more incidents" in Page(write(tmp_path, *spans, *skips)).text
    assert Path("page.html").stat().st_size < 500_000
    band = figures[0].axes[1].collections[0].get_paths()[0].vertices
    assert band[band[:, 1].argmax()].tolist() == [pytest.approx(12_345, abs=25), 50]


def test_a_parent_folder_means_its_latest_run(tmp_path, capsys):
    for version, time in [("version_10", 200), ("version_9", 100)]:
        shutil.copytree(STORED, tmp_path / "lightning_logs" / version)
        os.utime(tmp_path / "lightning_logs" / version / "incidents.jsonl", (time, time))
    main(["report", "lightning_logs"])
    assert [path.parent.name for path in tmp_path.rglob("report.html")] == ["version_10"]
    assert "the latest of 2 runs" in capsys.readouterr().out


def test_what_cannot_be_reported_is_refused_in_a_line(tmp_path, capsys):
    assert "There is no incidents.jsonl in or below" in refusal(capsys, tmp_path)
    assert "No such file" in refusal(capsys, tmp_path / "typo")
    assert "is not an incidents.jsonl" in refusal(capsys, ROOT / "LICENSE", "-o", "page.html")
    assert "is the log itself" in refusal(capsys, write(tmp_path), "-o", "incidents.jsonl")
    write(tmp_path, {"type": "start", "format": 2})
    assert re.search("has format 2, .* reads format 1. Upgrade", refusal(capsys, tmp_path))


def test_a_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "precision_plugin.reporting.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "needs jinja2: pip install 'precision-plugin[report]'" in refusal(capsys, STORED)


def audit(step, peak=100, **more):
    row = {"type": "headroom", "step": step, "dtype": "fp16", "peaks": {"hot": peak}}
    return row | {"underflow": 0.25} | more


def test_a_run_records_its_headroom_and_the_page_draws_it(tmp_path):
    trained(batches(2), build(gain=5000), log_dir=tmp_path).close()
    (row,) = rows(tmp_path, "headroom")
    assert list(row) == ["type", "step", "dtype", "peaks", "underflow"]
    assert (next(iter(row["peaks"])), len(row["peaks"])) == ("hot", 3)
    text = Page(tmp_path).text
    assert f"{row['peaks']['hot']:,.0f} {65504 / row['peaks']['hot']:.3g}" in text
    assert text.count("Headroom") > 3
    assert "Headroom" not in Page(STORED).text


def test_the_page_of_a_bf16_run_names_what_fp16_could_not_serve(tmp_path):
    name = "<script>$x$"
    unfit = {"dtype": "bf16", "peaks": {name: 9e4, "b": 7e4}, "unfit_count": 2}
    page = Page(write(tmp_path, audit(0, **unfit, unfit=[name, "b"]), audit(100, **unfit)))
    assert f"could not be served in fp16 as it is: {name} reaches 90,000" in page.text
    assert f'exclude=["{name}", "b"]' in page.text
    assert "script" not in page.tags


def test_odd_audits_are_counted(tmp_path):
    odd = [audit(1, 0), audit(2, "nan"), audit(3, peaks={}), audit(4, underflow=2)]
    odd += [audit(5, unfit=[1]), audit(6, peaks=[1]), audit(7, 1e300)]
    extreme = [audit(8, 1e-90, underflow=None), audit(9, 1e90)]
    assert "7 lines that could not be read" in Page(write(tmp_path, *odd, *extreme)).text


def test_many_audits_give_a_small_page(tmp_path):
    Page(write(tmp_path, *(audit(1000 * each, 100 + each % 97) for each in range(20_000))))
    assert Path("page.html").stat().st_size < 200_000


def test_an_observed_run_is_not_said_to_have_been_changed(tmp_path):
    model, settings = build(gain=LOUD), {"dtype": "fp16", "observe": True, "log_dir": tmp_path}
    automatic(model, sgd(model), batches(6, bad=[0]), **settings).close()
    page, run = Page(tmp_path), read(tmp_path / "incidents.jsonl")
    assert (run.marks, run.promotions, list(run.advised)) == ({}, {}, ["model.hot"])
    assert run.advised["model.hot"].text.startswith("model.hot overflowed")
    assert "nothing in it was changed" in page.text
    assert "would have been  1  skip" in page.text
    assert "Would have been promoted to fp32" in page.text
    assert "Promoted to fp32" not in page.text
    assert '"model.hot"' in page.snippet
    assert "observe=" not in page.snippet
