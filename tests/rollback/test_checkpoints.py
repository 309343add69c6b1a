"""Checkpoints on the disk: whole or absent, whatever happens."""

import json
import logging
import os
import shutil
import signal
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from precision_plugin import Guard, RecoveryError, SettingsError
from tests.helpers.kit import DEVICE, ROOT, adam, assert_same, batches, build, run_python, sgd
from tests.helpers.resumable import EVERY_4, Run


def names(folder="good"):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_resumed_run_is_the_run_that_never_stopped():
    unbroken, resumed = Run(growth_interval=5).train(23), Run(growth_interval=5)
    assert names() == ["000003-step-12", "000004-step-16"]  # 20 is not trusted yet
    assert resumed.guard.resume() == 16
    assert resumed.guard.promoted == ["hot"]
    resumed.train(23)
    assert_same(resumed.model, unbroken.model), assert_same(resumed.ema, unbroken.ema)
    assert resumed.guard.state_dict() == unbroken.guard.state_dict()
    resumed.train(28)
    assert names() == ["000005-step-20", "000006-step-24"]


def test_there_may_be_nothing_to_resume():
    assert Run().guard.resume() is None
    model = build()
    with pytest.raises(SettingsError, match="checkpoint_dir"):
        Guard(model, sgd(model)).resume()


def test_a_run_that_does_not_resume_is_told_and_deletes_nothing_of_the_last(caplog):
    Run().train(12)
    Run().train(20)
    assert "guard.resume() would go on from" in caplog.text
    assert names() == ["000001-step-4", "000002-step-8", "000005-step-12", "000006-step-16"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", ["state.pt", "manifest.json"])
@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 50), flip_a_bit, Path.unlink])
def test_a_damaged_checkpoint_is_passed_over(harm, file, caplog):
    Run().train(12)
    harm(Path("good/000002-step-8/rank-0", file))
    assert Run().guard.resume() == 4
    assert "000002-step-8 is passed over: " in caplog.text
    harm(Path("good/000001-step-4/rank-0", file))
    with pytest.raises(RecoveryError, match=r"Every checkpoint in .*good is damaged"):
        Run().guard.resume()


def in_another_process(folder, before_the_third_write):
    script = f"""
import os, resource, signal, threading, time, torch
from pathlib import Path
from tests.helpers.resumable import EVERY_4, Run
folder = Path({str(folder)!r})
run = Run(folder).train(12)
{before_the_third_write}
run.train(20)
print("went on")
"""
    return run_python("-c", script)


def test_a_kill_during_a_write(tmp_path, caplog):
    result = in_another_process(
        tmp_path,
        """
class Ballast:
    state_dict, load_state_dict = lambda _: torch.ones(2**25), lambda *_: None

def kill_mid_write():
    while not any(file.stat().st_size for file in folder.glob("*/*.partial/*")):
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)

run.guard.register(ballast=Ballast())
threading.Thread(target=kill_mid_write).start()
""",
    )
    assert result.returncode == -signal.SIGKILL
    assert Run(tmp_path).guard.resume() == 8
    assert "000003-step-12 is passed over: its write was not finished" in caplog.text


def test_a_disk_that_takes_no_more(tmp_path):
    result = in_another_process(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))")
    assert "could not be written: [Errno 27] File too large" in result.stderr
    assert result.stdout == "went on\n"
    assert names(tmp_path) == ["000001-step-4", "000002-step-8"]
    assert Run(tmp_path).guard.resume() == 8


def test_a_folder_that_has_become_read_only():
    with tempfile.TemporaryDirectory() as folder:  # one that any user can reach
        result = in_another_process(
            folder,
            f"""
os.chmod({folder!r}, 0o555)
resumed = Run({folder!r})
if os.geteuid() == 0:  # root writes anywhere
    os.seteuid(65534)
resumed.guard._run.rollback.store.check_access()
print(resumed.guard.resume())
""",
        )
    assert result.stdout == "8\nwent on\n", result.stderr
    assert f"No checkpoint can be written in {folder}: Permission denied" in result.stderr
    assert "could not be written: [Errno 13] Permission denied" in result.stderr


def test_a_newer_format_is_refused_by_name():
    Run().train(12)
    path = Path("good/000002-step-8/rank-0/manifest.json")
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(SettingsError, match=r"000002-step-8 has format 2.*Upgrade"):
        Run().guard.resume()


@pytest.mark.parametrize(
    ("change", "optimizer", "cause"),
    [
        ({"head": nn.Linear(16, 3)}, adam, r"head\.bias is \[2\] there, and \[3\] here"),
        ({"extra": nn.Linear(1, 1)}, adam, r"extra\.bias is absent there"),
        ({}, sgd, "optimizer 0 is Adam .* there, and SGD"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused_and_changes_nothing(change, optimizer, cause):
    def start(change, optimizer):
        model = build()
        for name, module in change.items():
            setattr(model, name, module.to(DEVICE))
        return model, Guard(model, optimizer(model), checkpoint_dir="good", **EVERY_4)

    model, guard = start({}, adam)
    for batch in batches(7):
        guard.step(model, batch)
    guard.close()
    model, guard = start(change, optimizer)
    with pytest.raises(SettingsError, match=f"step-4 is not a checkpoint of this model: .*{cause}"):
        guard.resume()
    assert_same(model.embed, build().embed)


def test_frozen_weights_are_not_saved_but_a_change_in_them_is_noticed(caplog):
    def start():
        model = build()
        model.embed.requires_grad_(False)
        return model, Guard(model, adam(model), checkpoint_dir="good", **EVERY_4)

    model, guard = start()
    for batch in batches(7):
        guard.step(model, batch)
    guard.close()
    assert "embed.weight" not in torch.load("good/000001-step-4/rank-0/state.pt")["model"]
    assert (start()[1].resume(), "frozen" in caplog.text) == (4, False)
    model, guard = start()
    model.embed.weight[0, 0] += 1
    guard.resume()
    assert "1 frozen weights, such as embed.weight" in caplog.text


def test_state_that_could_not_be_loaded_safely_is_not_written(caplog):
    class Odd:
        def state_dict(self):
            return {"share": Fraction(1, 3)}

        def load_state_dict(self, state):
            pass

    run = Run()
    run.guard.register(odd=Odd())
    run.train(8)
    (record,) = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert "a state_dict holds fractions.Fraction" in record.getMessage()
    assert names() == []


def test_format_1_opens_whole():
    """Written by `Run().train(8)`. It must never be made again."""
    shutil.copytree(ROOT / "tests/stored/checkpoint-1", "good")
    run = Run()
    assert run.guard.resume() == 4
    stored = torch.load("good/000001-step-4/rank-0/state.pt", weights_only=True)
    for live, saved in [
        (run.model.state_dict(), stored["model"]),
        (run.ema.state_dict(), stored["registered"]["ema"]),
        (run.optimizer.state_dict()["state"], stored["optimizers"][0]["state"]),
    ]:
        torch.testing.assert_close(dict(live), dict(saved), atol=0, rtol=0, check_device=False)
    assert (run.guard.promoted, run.guard.loss_scale, run.ema.n_averaged) == (["hot"], 256, 4)
    assert run.scheduler.get_last_lr() == [pytest.approx(1e-2 * np.cos(4 / 40))]
    assert run.guard.step(run.model, batches(1)[0]).applied
