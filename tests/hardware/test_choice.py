"""The dtype of a run."""

import logging

import pytest
import torch

from precision_plugin import Guard, probe
from precision_plugin.hardware import machine
from precision_plugin.hardware.facts import Facts
from precision_plugin.policy.dtype_selection import warn_once
from tests.helpers.devices import A100, BAD_H20, T4
from tests.helpers.kit import LOUD, batches, build, sgd


@pytest.fixture
def start_on(monkeypatch):
    def start(device, **settings):
        facts = Facts.parse(device)
        monkeypatch.setattr(machine, "read_facts", lambda _: facts)
        model = build(gain=LOUD)
        guard = Guard(model, sgd(model), **settings)
        assert all(guard.step(model, batch).applied for batch in batches(2))
        return guard

    return start


def test_auto_is_what_the_probe_says_and_is_logged_once(caplog):
    caplog.set_level(logging.INFO, "precision_plugin")
    model = build()
    guard = Guard(model, sgd(model))
    for batch in batches(3):
        guard.step(model, batch)
    (line,) = [message for message in caplog.messages if message.startswith("Computing in")]
    assert guard.dtype == probe().dtype
    assert probe().reasons[0] in line


def test_an_explicit_dtype_that_is_known_to_be_bad_is_used_with_one_warning(start_on, caplog):
    warn_once.cache_clear()
    assert [start_on(BAD_H20, dtype="bf16").dtype for _ in range(2)] == [torch.bfloat16] * 2
    assert caplog.text.count("SIGFPE") == 1


def test_resuming_on_other_hardware_works_and_says_what_changed(start_on, caplog):
    saved = start_on(T4, dtype="fp16").state_dict()
    start_on(T4, dtype="fp16").load_state_dict(saved)
    assert "resumes" not in caplog.text

    guard = start_on(A100, dtype="bf16")
    guard.load_state_dict(saved)
    assert "saved in fp16 on Tesla T4 (torch 2.6.0" in caplog.messages[-1]
    assert "resumes in bf16 on NVIDIA A100" in caplog.messages[-1]
    assert (guard.promoted, guard.loss_scale) == (["hot"], 1)
