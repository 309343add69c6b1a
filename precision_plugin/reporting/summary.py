"""What a run amounted to, in the words that the last message and the report share."""

import json
from collections.abc import Mapping

from precision_plugin.base.model import ROOT
from precision_plugin.reporting.exclude_rules import exclude_rules

NOUNS = {
    "promote": "promotion",
    "rollback": "rollback",
    "restore": "restore",
    "skip": "skip",
    "warning": "warning",
    "failure": "guard failure",
    "rescale": "rescale",
    "upcast": "upcast",
}
REPAIRS = ("promote", "rollback", "restore", "skip", "warning", "failure")
"""The actions that a healthy run never needs."""
NOTHING_APPLIED = "No step was applied, so the model has learned nothing."
ROOT_NOTE = "The top-level code was promoted. It has no rule, so each run finds that again."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def needed_repair(counts: Mapping[str, int]) -> bool:
    return any(counts.get(action) for action in REPAIRS)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(
        counted(counts[each], noun) for each, noun in NOUNS.items() if counts.get(each)
    )


def summary(
    steps: int,
    counts: Mapping[str, int],
    given: list[str],
    promoted: list[str],
    anchored: Mapping[str, str],
) -> str:
    lines = [f"After {counted(steps, 'step')}: {tally(counts) or 'no incidents'}."]
    if (rules := exclude_rules(given, promoted, anchored)) != exclude_rules(given, (), {}):
        pasted = json.dumps(rules, ensure_ascii=False)
        lines.append(f"To start with the promoted modules in fp32: exclude={pasted}")
    if ROOT in promoted:
        lines.append(ROOT_NOTE)
    return "\n  ".join(lines)
