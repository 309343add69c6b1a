"""The report survives any damaged line."""

import json

import pytest

from precision_plugin.reporting.page import render
from precision_plugin.reporting.reader import read
from tests.helpers.kit import ROOT
from tests.helpers.rows import rows

STORED = ROOT / "tests/stored/log-1"
ODD = [None, True, -1, 1e308, 10**400, "", "\ud800", [], [[]], {"a": {}}]
ODD += [[-1e308, 0, 1e308], [5e-324, 1, 1e99], ["nan", "inf", "-inf"]]


def page_of(lines, folder):
    path = folder / "incidents.jsonl"
    path.write_text("\n".join(lines))
    return render(read(path), "run")


@pytest.mark.parametrize("value", ODD, ids=range(len(ODD)))
def test_an_odd_value_under_each_key(value, tmp_path):
    whole = rows(STORED)
    one_of_each = {row["type"]: row for row in whole}.values()
    damaged = [row | {key: value} for row in one_of_each for key in row if key != "format"]
    assert "<svg" in page_of(map(json.dumps, whole + damaged), tmp_path)


def test_lines_that_are_no_rows_and_a_lost_header(tmp_path):
    lines = [json.dumps(row) for row in rows(STORED) if row["type"] != "start"]
    assert "<svg" in page_of(["[" * 100_000, "null", "\0", "9" * 5000, *lines], tmp_path)
    assert read(tmp_path / "incidents.jsonl").damaged_lines == 4
