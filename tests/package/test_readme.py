"""Each block in the README does what it shows."""

import re
import shlex
import subprocess

import pytest
import torch

from tests.helpers.entry_points import Task, loader
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    ROOT,
    Net,
    actions,
    adam,
    batches,
    build,
    run_python,
    train_stock,
)
from tests.helpers.pages import blocks, loss_fell, shell, text_of
from tests.helpers.pair import environment

ONE_LINE, LIGHTNING = blocks("README.md", "python")
SET_UP, ACCELERATE, DEEPSPEED = blocks("README.md", "sh")
(DEMO_OUTPUT,) = blocks("README.md", "text")


def test_no_block_is_left_out():
    languages = re.findall(r"(?m)^```(\w+)", text_of("README.md"))
    assert set(languages) == {"python", "sh", "text", "yaml", "json"}


def test_the_one_line_heals_a_loop():
    model = build(Net, LOUD)
    given = {"model": model, "optimizer": adam(model)}
    exec(ONE_LINE, given)
    train_stock(model, given["optimizer"], batches(2), torch.float16)
    assert given["guard"].promoted == ["hot"]


def test_lightning_skips_a_bad_batch():
    exec(LIGHTNING, made := {})
    trainer, model = made["trainer"], build()
    trainer.fit_loop.max_epochs = 1
    trainer.fit(Task(model, adam(model)), loader(batches(3, bad=[1])))
    assert actions(trainer.precision_plugin.guard) == ["skip"]


@pytest.mark.parametrize("name", ["accelerate.yaml", "deepspeed.json"])
def test_the_configs_are_those_of_the_examples(name):
    file = ROOT / "examples" / name
    assert blocks("README.md", file.suffix[1:]) == [file.read_text("utf-8")]


@pytest.mark.slow
def test_accelerate_launch_applies_the_entry_and_heals():
    result = shell(ACCELERATE, ROOT)
    assert 'exclude=["LayerNorm", "0"]' in result.stderr
    assert result.stdout.startswith("fp16: ")
    assert loss_fell(result.stdout)


@pytest.mark.slow
def test_the_deepspeed_launcher_heals(tmp_path):
    pytest.importorskip("deepspeed")
    # Keep it off any hosts that this machine lists, and off a port that another test may hold.
    here = f"--hostfile {tmp_path / 'none'} --master_port {environment()['MASTER_PORT']}"
    program, rest = DEEPSPEED.split(maxsplit=1)
    result = shell(f"{program} {here} --include localhost:0 {rest}", ROOT)
    assert "with 0 steps skipped" in result.stdout
    assert 'exclude=["likelihood"]' in result.stderr
    assert loss_fell(result.stdout)


def test_the_commands_are_targets_of_the_makefile():
    _, demo, test = (shlex.split(line, comments=True) for line in SET_UP.splitlines())
    assert b"examples/flan_t5.py" in subprocess.check_output([*demo, "--dry-run"], cwd=ROOT)
    assert b"pytest" in subprocess.check_output([*test, "--dry-run"], cwd=ROOT)
    assert " ".join(test) in (ROOT / ".ci/run").read_text("utf-8").splitlines()


@pytest.mark.hub
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU draws other dropout masks")
def test_the_demo_prints_what_is_shown():
    result = run_python("examples/flan_t5.py", "--steps", "1")
    if "could not be reached" in result.stderr:
        pytest.skip("the model could not be downloaded")
    shown = DEMO_OUTPUT
    assert shown.splitlines()[0] in result.stderr.splitlines()
    real, promised = (re.search(r"(?m)^step 0 .*", text)[0] for text in (result.stdout, shown))
    losses = [[float(figure) for figure in row.split()[2:]] for row in (real, promised)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01, nan_ok=True)


def test_every_link_between_the_pages_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(
            r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8")) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, (page.name, target, anchor)


def test_every_page_is_in_the_table_and_every_one_that_the_code_names_exists():
    pages = {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}
    assert set(re.findall(r"(?m)^\| \[.*]\((docs/.*?)\)", text_of("README.md"))) == pages
    for source in (ROOT / "precision_plugin").rglob("*.py"):
        assert set(re.findall(r"docs/[\w-]+\.md", source.read_text("utf-8"))) <= pages, source
