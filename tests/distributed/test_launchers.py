"""Two processes through each real launcher, with the faults on one."""

import os

import pytest
import torch

from tests.distributed.jobs import Ending
from tests.distributed.pair import environment
from tests.distributed.test_verdicts import agreed
from tests.kit import ROOT, run_python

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


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(tmp_path, strategy):
    launch(SCRIPT, strategy, tmp_path, variables=environment())
    ending = agreed(endings(tmp_path, "0-of-2", "1-of-2"))
    assert (ending.actions, ending.promoted) == (["upcast", "promote", "skip"], ["hot"])
    agreed([ending, *endings(tmp_path, "main")])
