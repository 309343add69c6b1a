"""The report: one HTML page that needs no other file, no script and no network."""

import json
from importlib import resources
from typing import Any

import jinja2

from precision_plugin.base.model import ROOT
from precision_plugin.reporting import chart, summary
from precision_plugin.reporting.exclude_rules import exclude_rules
from precision_plugin.reporting.reader import Run

_MOST_CAUSES = 200
_LONGEST_TEXT = 2000


def render(run: Run, title: str) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"grouped": "{:,}".format, "counted": summary.counted}
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    # If there are too many to list, a rollback matters more than one more kind of skip.
    causes = sorted(run.causes.values(), key=lambda cause: cause.action in ("skip", "rescale"))
    return environment.from_string(template).render(
        title=title,
        run=run,
        start=run.starts[-1],
        counts={action: len(run.marks.get(action, ())) for action in summary.NOUNS},
        nouns=summary.NOUNS,
        colours=chart.COLOURS,
        chart=chart.draw(run),
        causes=sorted(causes[:_MOST_CAUSES], key=lambda cause: cause.first),
        unlisted=sum(cause.count for cause in causes[_MOST_CAUSES:]),
        longest_text=_LONGEST_TEXT,
        snippet=_snippet(run),
        root_note=summary.ROOT_NOTE if ROOT in run.promotions else None,
    )


def _snippet(run: Run) -> str:
    start = run.starts[-1]
    keywords = {"dtype": start.dtype, **start.settings}
    rules = exclude_rules(keywords.pop("exclude"), run.promotions, run.rules)
    lines = [f"    {name}={_literal(value)}," for name, value in keywords.items()]
    if rules:
        lines += ["    exclude=[", *(f"        {_literal(rule)}," for rule in rules), "    ],"]
    return "\n".join(["SafeMixedPrecision(", *lines, ")"])


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
