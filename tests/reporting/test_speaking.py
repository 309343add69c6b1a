"""One message for each incident, repeats folded, and a summary at the end."""

import gc
import json
import logging
import math
from collections import OrderedDict

import torch
from torch import nn

from tests.helpers.kit import LOUD, Net, actions, batches, build, run_python
from tests.helpers.rows import rows, trained


def summaries(caplog):
    return [message for message in caplog.messages if message.startswith("After")]


def test_repeats_are_folded_but_all_recorded(caplog, tmp_path):
    data = batches(30, bad=range(0, 24, 2))
    data[25]["y"][0, 0] = math.nan
    guard = trained(data, log_dir=tmp_path)
    first, second, tenth, other = caplog.messages
    assert first == guard.incidents[0].message
    assert "2 such skips since step 0. The next message is at 10." in second
    assert tenth.startswith("step 18: batch['x'] holds NaN or infinity\n  That makes 10 such")
    assert other == guard.incidents[-1].message
    assert actions(guard) == ["skip"] * 13
    assert [row["message"] for row in rows(tmp_path, "incident")] == [
        incident.message for incident in guard.incidents
    ]


def test_fields_that_differ_by_a_digit_are_different_causes(caplog):
    class Paired(Net):
        def forward(self, pair):
            return super().forward(dict(zip("xy", pair, strict=True)))

    data = [(batch["x"], batch["y"]) for batch in batches(2, bad=[0])]
    data[1][1][0, 0] = math.nan
    guard = trained(data, build(Paired))
    assert caplog.messages == [incident.message for incident in guard.incidents]
    assert len(caplog.messages) == 2


def test_a_healthy_run_says_nothing_above_info(caplog, tmp_path):
    caplog.set_level(logging.INFO, "precision_plugin")
    trained(batches(5), init_scale=2**17, log_dir=tmp_path).close()
    assert {record.levelno for record in caplog.records} == {logging.INFO}
    assert summaries(caplog)[0].startswith("After 5 steps: 2 rescales.")


def test_the_summary_comes_once_and_its_exclude_list_works(caplog):
    def odd():
        made = build(gain=LOUD)
        made.hot = nn.Sequential(OrderedDict({"w[0]": made.hot}))
        return made

    guard = trained(batches(4, bad=[2]), odd(), exclude=[nn.LayerNorm])
    guard.close()
    guard.close()
    del guard
    gc.collect()
    (summary,) = summaries(caplog)
    assert summary.startswith("After 4 steps: 1 promotion, 1 skip.")
    rules = json.loads(summary.partition("exclude=")[2])
    assert rules == ["LayerNorm", "hot.w[[]0]"]
    assert actions(trained(batches(2), odd(), exclude=rules)) == []


def test_the_root_is_not_offered_as_a_rule(caplog):
    class Masking(Net):
        def predict(self, x):
            out = super().predict(x)
            return out + torch.zeros_like(out).masked_fill(out > 1e9, -1e9)

    guard = trained(batches(1), build(Masking))
    guard.close()
    assert guard.promoted == [""]
    assert "exclude" not in summaries(caplog)[0]
    assert "top-level code was promoted" in summaries(caplog)[0]


def test_an_unclosed_run_is_summed_up_with_the_promotions_last_noted(caplog):
    guard = trained(batches(1), build(gain=LOUD))
    guard._run.log.note_promoted(1, ["head"])
    del guard
    gc.collect()
    assert summaries(caplog)[0].endswith('exclude=["head"]')


def test_closing_before_any_step(caplog, tmp_path):
    trained([], log_dir=tmp_path / "run").close()
    assert caplog.messages == []
    assert not (tmp_path / "run").exists()


def test_a_script_that_just_exits_is_summed_up_once(tmp_path):
    result = run_python(
        "-c",
        "import os, sys; from tests.helpers.kit import *; from tests.helpers.rows import trained\n"
        "guard = trained(batches(1), build(gain=LOUD), log_dir=sys.argv[1])\n"
        "os.wait() if os.fork() else sys.exit()",
        tmp_path,
    )
    assert result.stderr.count("After 1 step: 1 promotion.") == 1, result.stderr
    assert 'in fp32: exclude=["hot"]' in result.stderr
    assert [row["type"] for row in rows(tmp_path)] == ["start", "incident", "span", "end"]
