"""A printed `exclude` list matches the modules that were promoted, and no others."""

import json
from collections import OrderedDict

import pytest
from torch import nn

from precision_plugin.base.model import ModelTree
from precision_plugin.numerics.exclusions import excluded_names
from precision_plugin.reporting.exclude_rules import exclude_setting
from precision_plugin.reporting.page import render
from precision_plugin.reporting.reader import read
from tests.helpers.kit import LOUD, batches, build, only
from tests.helpers.rows import trained


def named(*names, inner=None):
    return nn.Sequential(OrderedDict((name, inner() if inner else nn.ReLU()) for name in names))


def rules_in(text):
    return json.JSONDecoder().raw_decode(text.partition("exclude=")[2])[0]


NAMES = ("0", "wo", "ReLU", "Sequential", "w[0]", "w*", "w?")
TREE = ModelTree(named(*NAMES, inner=lambda: named(*NAMES)))


@pytest.mark.parametrize("outer", NAMES)
def test_each_rule_matches_its_own_module_alone(outer):
    for name in (outer, *(f"{outer}.{inner}" for inner in NAMES)):
        assert excluded_names(rules_in(exclude_setting([name], TREE)), TREE) == [name]


def test_the_message_the_summary_and_the_report_give_the_same_rule(caplog, tmp_path):
    guard = trained(batches(1), build(gain=LOUD, middle=named("hot")), log_dir=tmp_path)
    guard.close()
    assert rules_in(only(guard, "promote").message) == rules_in(caplog.messages[-1]) == [".hot"]
    assert ".hot" in render(read(tmp_path / "incidents.jsonl"), "run").partition("exclude=[")[2]
