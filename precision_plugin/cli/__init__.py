"""The `precision-plugin` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from precision_plugin.cli import probe, report
from precision_plugin.errors import PrecisionError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="precision-plugin")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("probe", help="choose the dtype for this machine, and say why")
    command.add_argument("--json", action="store_true", help="print for scripts and bug reports")
    source = command.add_mutually_exclusive_group()
    source.add_argument("--facts", type=Path, metavar="FILE", help="decide for a saved description")
    source.add_argument("--retest", action="store_true", help="ignore cached results")
    command = commands.add_parser("report", help="write a run's record as one HTML page")
    command.add_argument(
        "run", type=Path, metavar="RUN_DIR", help="incidents.jsonl, its folder, or one above that"
    )
    command.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html beside the log"
    )
    args = parser.parse_args(argv)
    try:
        if args.command == "probe":
            probe.run(args.facts, args.retest, args.json)
        else:
            report.run(args.run, args.output)
    except PrecisionError as error:
        parser.exit(1, f"precision-plugin: {error}\n")
