"""`python -m precision_plugin train.py`: run an unmodified script under protection."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from precision_plugin import config
from precision_plugin.calls import ownership
from precision_plugin.errors import SettingsError
from precision_plugin.integrations import unmodified

_NOTHING_PROTECTED = """
precision-plugin: WARNING: NOTHING WAS PROTECTED in this process.
  {} trained no model that could be found. On several ranks, one is found only in DDP or FSDP2.
  Name it in the script: precision_plugin.protect(model, optimizer)
"""


def main() -> None:
    parser = argparse.ArgumentParser("python -m precision_plugin", allow_abbrev=False)
    parser.add_argument("--config", type=Path, metavar="FILE", help="has a safe_precision block")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("--local_rank", "--local-rank", help="is passed on to the script")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name the script to run")
    script, *arguments = options.command
    if not (options.is_module or Path(script).exists()):
        parser.error(f"there is no file {script!r}")
    if options.config is not None:
        os.environ[config.VARIABLE] = str(options.config.absolute())
    try:
        settings = config.resolve({})
    except SettingsError as error:
        parser.error(str(error))

    rank = [f"--local_rank={options.local_rank}"] if options.local_rank is not None else []
    sys.argv = [script, *rank, *arguments]
    unmodified.install(settings)
    try:
        if options.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
        unmodified.loop_finder().close()
    finally:
        if not ownership.any_was_protected():
            print(_NOTHING_PROTECTED.format(script), file=sys.stderr)


if __name__ == "__main__":
    main()
