import os
import re

import pytest

from tests.helpers.kit import run_python
from tests.helpers.pages import blocks, loss_fell, without_figures

pytestmark = pytest.mark.slow


def test_the_plain_loop_heals_skips_and_learns():
    result = run_python("examples/plain_loop.py")
    final = re.search(
        r"final loss (\S+); promoted \['attention', 'attention\.qkv'\]", result.stdout
    )
    assert float(final[1]) < 0.1
    assert "step 3: batch['signal'] holds NaN" in result.stderr
    (quoted,) = blocks("healing.md", "text")
    assert without_figures(quoted) in without_figures(result.stderr)


def test_without_the_hub_the_demo_names_another_example(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = run_python("examples/flan_t5.py", env=os.environ | offline)
    assert result.returncode == 1
    assert re.search(r"(?s)could not be reached.*examples/plain_loop\.py", result.stderr)
    assert "Traceback" not in result.stderr


def test_lora_through_the_trainer():
    result = run_python("examples/trainer_lora.py")
    assert "It counts: [3, 4, 5, 6, 7, 8]" in result.stdout, result.stderr


@pytest.mark.parametrize("way", ["accelerate", "plain"])
def test_the_controlnet(way):
    pytest.importorskip("diffusers")
    result = run_python("examples/controlnet.py", way)
    assert "EMA is finite: True" in result.stdout, result.stderr
    assert loss_fell(result.stdout)


def test_the_diffusion_decoder_does_not_train_unprotected():
    """`test_readme.py` has its protected run, and that of the Accelerate loop."""
    pytest.importorskip("deepspeed")
    result = run_python("examples/diffusion_decoder.py")
    assert "loss scale already at minimum" in result.stderr


def test_the_diffusers_pipeline_is_served():
    result = run_python("examples/serve_diffusers.py")
    assert re.findall(r"(\d+)% of the pixels", result.stdout) == ["100", "0"], result.stderr


@pytest.mark.hub
def test_flan_t5_is_served():
    result = run_python("examples/serve_flan_t5.py")
    if "OSError" in result.stderr:
        pytest.skip("the model could not be downloaded")
    texts = [line[18:] for line in result.stdout.splitlines()]
    assert texts == [texts[0]] * 3, result.stderr
