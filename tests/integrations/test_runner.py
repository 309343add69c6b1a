"""`python -m precision_plugin train.py`."""

import os

import pytest

from tests.helpers.kit import ROOT, run_python


@pytest.fixture
def run(tmp_path):
    def run_script(code, *arguments, options=()):
        (tmp_path / "train.py").write_text(code)
        command = ["-m", "precision_plugin", *options, tmp_path / "train.py", *arguments]
        return run_python(*command, env=os.environ | {"PYTHONPATH": ROOT})

    return run_script


def test_the_script_runs_as_itself_and_is_told_if_nothing_was_protected(run, tmp_path):
    (tmp_path / "beside.py").write_text("ANSWER = 42")
    code = "import beside, sys; print(__name__, sys.argv[1:], 'lightning' in sys.modules); exit(3)"
    result = run(code, "--config", "its own", "-m", "--", "-h")
    assert result.stdout == "__main__ ['--config', 'its own', '-m', '--', '-h'] False\n"
    assert result.returncode == 3
    assert "NOTHING WAS PROTECTED" in result.stderr


def test_a_bad_config_stops_it_before_the_script_starts(run, tmp_path):
    (tmp_path / "c.yaml").write_text("safe_precision: {dtpye: bf16}")
    result = run("print('started')", options=["--config", tmp_path / "c.yaml"])
    assert (result.returncode, result.stdout) == (2, "")
    assert "c.yaml: Unknown setting 'dtpye'. Did you mean 'dtype'?" in result.stderr


def test_each_framework_is_protected_and_a_script_may_do_it_itself(run):
    result = run("""
import os, tempfile
import lightning as L, pytorch_lightning, torch
from tests.helpers.entry_points import *
from tests.helpers.kit import *

os.chdir(tempfile.mkdtemp())
def fresh():
    return (model := build(gain=LOUD)), sgd(model)

make_trainer(precision="16-mixed").fit(Task(*fresh()), loader(batches(1)))
print(type(make_trainer(pytorch_lightning).precision_plugin).__name__)
fabric = L.Fabric(accelerator=DEVICE, devices=1, precision="16-mixed")
fabric.setup(*fresh())[0](batches(1)[0])
make_accelerator(mixed_precision="fp16").prepare(*fresh())[0](batches(1)[0])
make_hf_trainer(*fresh(), batches(1), fp16=True).train()
for own in (automatic, accelerate, hf_trainer):
    print(own(*fresh(), batches(1), dtype="bf16").dtype)
""")
    printed = [line for line in result.stdout.splitlines() if "[WARNING]" not in line]  # DeepSpeed
    assert printed == ["SafeMixedPrecision", *["torch.bfloat16"] * 3], result.stderr
    assert result.stderr.count("hot overflowed fp16") == 4
    assert "NOTHING" not in result.stderr


def test_a_plain_script_is_found_and_told_what_was_taken(run):
    result = run("""
from tests.helpers.kit import *
from tests.helpers.torch_loops import *

gan = build(Gan, critic_gain=LOUD)
generator, critic, optimizers = gan.generator, gan.critic, gan.optimizers()
print(torch.tensor(gan.fit(optimizers, batches(6), [make_scaler()] * 2)).isfinite().all().item())

for fold in range(2):  # a new model, and then a new optimizer for it
    model = build(Predictor, LOUD)
    with torch.no_grad():
        model(batches(1)[0]["x"])
    for phase in range(2):
        recipe(model, adam(model), batches(4, bad=[2]), BF16)
    print(all(weight.isfinite().all() for weight in model.parameters()))
""")
    assert result.stdout.split() == ["True"] * 3, result.stderr
    assert result.stderr.count("Protecting Gan (804 weights), trained by Adam and Adam.") == 1
    assert result.stderr.count("Protecting Predictor (418 weights), trained by Adam.") == 2
    assert "critic.hot overflowed fp16" in result.stderr
    assert "NOTHING" not in result.stderr
