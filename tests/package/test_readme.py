"""Each block in the README does what it shows."""

import os
import re
import shlex
import subprocess

import pytest

from tests.helpers.kit import DEVICE, ROOT, run_python
from tests.helpers.pair import environment

README = (ROOT / "README.md").read_text("utf-8")
BLOCKS = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", README)

BEFORE = """
import lightning as L, os, tempfile
from tests.helpers.engines import import_deepspeed
from tests.helpers.entry_points import Task, loader, make_accelerator
from tests.helpers.kit import *

os.chdir(tempfile.mkdtemp())
accelerator, model = make_accelerator(), build()
optimizer, config = adam(model), {"train_micro_batch_size_per_gpu": 1}
import_deepspeed()
"""
AFTER = """
data, other, third = batches(3, bad=[1]), build(), build()
trainer.fit_loop.max_epochs = 1
trainer.fit(Task(other, adam(other)), loader(data))
third, prepared = accelerator.prepare(third, adam(third))
for batch in data:
    accelerator.backward(third(batch))
    prepared.step()
    prepared.zero_grad()
    engine.backward(engine({key: x.to(model.head.weight) for key, x in batch.items()}))
    engine.step()
print([actions(each) for each in (trainer.precision_plugin.guard, guard, engine.guard)])
"""


def block(language):
    (found,) = (text for kind, text in BLOCKS if kind == language)
    return found


def test_no_block_is_left_out():
    assert sorted(kind for kind, _ in BLOCKS) == ["python", "sh", "text"]


def test_each_way_in_skips_a_bad_batch():
    alone = environment(rank=0) | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    result = run_python("-c", BEFORE + block("python") + AFTER, env=os.environ | alone)
    assert result.stdout.endswith("[['skip'], ['skip'], ['skip']]\n"), result.stderr


def test_the_commands_are_targets_of_the_makefile():
    planned = [
        subprocess.check_output([*shlex.split(line, comments=True), "--dry-run"], cwd=ROOT)
        for line in block("sh").splitlines()
    ]
    assert b"examples/flan_t5.py" in planned[0]
    assert b"pytest" in planned[1]


@pytest.mark.hub
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU draws other dropout masks")
def test_the_demo_prints_what_is_shown():
    result = run_python("examples/flan_t5.py", "--steps", "1")
    if "could not be reached" in result.stderr:
        pytest.skip("the model could not be downloaded")
    shown = block("text")
    assert shown.splitlines()[0] in result.stderr.splitlines()
    real, promised = (re.search(r"(?m)^step 0 .*", text)[0] for text in (result.stdout, shown))
    losses = [[float(figure) for figure in row.split()[2:]] for row in (real, promised)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01, nan_ok=True)


def test_every_link_between_the_pages_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(
            r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8")) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, (page.name, target, anchor)
