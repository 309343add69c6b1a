"""Read what a run wrote, without the library's own reader."""

import json

import pytest

from precision_plugin import Guard
from tests.helpers.kit import build, sgd

FP16 = {"dtype": "fp16", "init_scale": 256}


def rows(folder, kind=None):
    lines = (folder / "incidents.jsonl").read_text().splitlines()
    found = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return [row for row in found if kind in (None, row["type"])]


def trained(data, model=None, **settings):
    """Return the guard, still open."""
    model = model or build()
    guard = Guard(model, sgd(model), **FP16 | settings)
    for batch in data:
        guard.step(model, batch)
    return guard
