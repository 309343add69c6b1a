import os
import re

from tests.kit import run_python


def test_the_plain_loop_heals_skips_and_learns():
    result = run_python("examples/plain_loop.py")
    final = re.search(r"final loss (\S+); promoted \['attention'\]", result.stdout)
    assert float(final[1]) < 0.1
    assert "step 3: batch['signal'] holds NaN" in result.stderr


def test_without_the_hub_the_demo_names_another_example(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = run_python("examples/flan_t5.py", env=os.environ | offline)
    assert result.returncode == 1
    assert re.search(r"(?s)could not be reached.*examples/plain_loop\.py", result.stderr)
    assert "Traceback" not in result.stderr
