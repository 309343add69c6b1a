"""Two processes through each real launcher, with the faults on one."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import eventful
from tests.helpers.jobs import Ending, agreed
from tests.helpers.kit import ROOT, run_python
from tests.helpers.pair import environment

SCRIPT = ROOT / "tests/distributed/launched.py"


def launch(*arguments, variables):
    result = run_python(*arguments, env=os.environ | variables | {"PYTHONPATH": ROOT}, timeout=200)
    assert result.returncode == 0, result.stderr


def endings(folder, *names):
    return [Ending(**torch.load(folder / f"{name}.pt")) for name in names]


def test_torchrun(tmp_path):
    variables = environment()
    address = ["--master-addr=127.0.0.1", f"--master-port={variables['MASTER_PORT']}"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--node-rank=0", *address]
    launch(*torchrun, SCRIPT, "torchrun", tmp_path, variables=variables)
    assert agreed(endings(tmp_path, "0-of-2", "1-of-2")).promoted == ["hot"]


def test_the_runner_under_torchrun_finds_a_plain_loop(tmp_path):
    variables = environment() | {"PYTHONPATH": ROOT}
    address = ["--master-addr=127.0.0.1", f"--master-port={variables['MASTER_PORT']}"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--node-rank=0", *address]
    command = [*torchrun, "-m", "precision_plugin", ROOT / "tests/distributed/plain.py", tmp_path]
    result = run_python(*command, env=os.environ | variables, timeout=200)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Protecting Sequential (92 weights), trained by SGD.") == 1
    assert result.stderr.count("at plain.py:16 on rank 1") == 1, result.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["loss"].isfinite()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(tmp_path, strategy):
    launch(SCRIPT, strategy, tmp_path, variables=environment())
    ending = agreed(endings(tmp_path, "0-of-2", "1-of-2"))
    assert (ending.actions, ending.promoted) == (["upcast", "promote", "skip"], ["hot"])
    agreed([ending, *endings(tmp_path, "main")])


def test_every_remedy_and_a_resume_under_ddp_spawn(tmp_path):
    launch(SCRIPT, "resume", tmp_path, variables=environment())
    ends = {}
    for name in ("unbroken", "resumed"):
        ends[name] = agreed(endings(tmp_path / name, "0-of-2", "1-of-2"))
        agreed([ends[name], *endings(tmp_path / name, "main")])
    eventful.assert_all_was_mended(ends["unbroken"])
    eventful.assert_resumed(**ends)


def test_an_observed_run_under_ddp_spawn_tells_its_listener_and_brings_back_its_plan(tmp_path):
    launch(SCRIPT, "observe", tmp_path, variables=environment())
    for rank in range(2):
        assert (tmp_path / f"heard-by-{rank}").read_text().split() == ["promote", "skip"]
    assert "model.hot" in (tmp_path / "precision_plan.json").read_text()


UNMODIFIED = ROOT / "tests/distributed/unmodified.py"
CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # which is how two processes are started, even on a CPU
num_processes: 2
num_machines: 1
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: {MASTER_PORT}
mixed_precision: fp16
mpirun_config:
  safe_precision:
    init_scale: 1e2
    exclude: LayerNorm
"""


@pytest.mark.parametrize(
    ("launcher", "runner", "arguments"),
    [
        ("accelerate", False, ["accelerate", "--protect"]),
        ("accelerate", True, ["accelerate"]),
        ("accelerate", True, ["trainer"]),
        ("python", True, ["lightning"]),
    ],
)
def test_a_script_is_configured_by_its_launch_config(tmp_path, launcher, runner, arguments):
    variables, config = environment() | {"ACCELERATE_USE_CPU": "true"}, tmp_path / "config.yaml"
    config.write_text(CONFIG.format(**variables))
    command = ["-m", "precision_plugin"] if runner else []
    if launcher == "accelerate":
        command = [
            Path(sys.executable).with_name("accelerate"),
            "launch",
            "--config_file",
            config,
            *command,
        ]
    else:
        command += ["--config", config]
    launch(*command, UNMODIFIED, arguments[0], tmp_path, *arguments[1:], variables=variables)
    (weights, dtypes), theirs = (torch.load(tmp_path / f"{rank}-of-2.pt") for rank in range(2))
    torch.testing.assert_close(weights, theirs[0], atol=0, rtol=0)
    assert all(weight.isfinite().all() for weight in weights.values())
    expected = {"hot": "torch.float32", "norm": "torch.float32", "head": "torch.float16"}
    assert dtypes == theirs[1] == expected
