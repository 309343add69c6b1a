from tests.helpers.kit import run_python


def test_importing_loads_no_framework_and_does_not_start_cuda():
    result = run_python(
        "-c",
        "import sys, torch; from precision_plugin import *\n"
        "names = {'lightning', 'pytorch_lightning', 'accelerate', 'transformers', 'deepspeed'}\n"
        "print(names & set(sys.modules), torch.cuda.is_initialized())",
    )
    assert result.stdout == "set() False\n", result.stderr


def test_lightning_is_changed_only_once_a_plugin_is_made():
    result = run_python(
        "-c",
        "import logging, lightning as L; before = L.Trainer.__init__\n"
        "from precision_plugin import SafeMixedPrecision\n"
        "print(L.Trainer.__init__ is before)\n"
        "SafeMixedPrecision()\n"
        "logging.getLogger('lightning.pytorch').setLevel('ERROR')\n"
        "print(type(L.Trainer(precision='bf16-mixed').precision_plugin).__name__)",
    )
    assert result.stdout == "True\nMixedPrecision\n", result.stderr
    assert "GPU available" not in result.stderr
