"""The report: one HTML page that needs no other file, no script and no network."""

import json
from importlib import resources
from typing import Any

import jinja2

from precision_plugin.base.model import ROOT
from precision_plugin.reporting import chart, headroom_messages, summary
from precision_plugin.reporting.exclude_rules import exclude_rules
from precision_plugin.reporting.headroom import FP16_LIMIT
from precision_plugin.reporting.reader import Run

_MOST_CAUSES = 200
_LONGEST_TEXT = 2000


def render(run: Run, title: str) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"grouped": "{:,}".format, "counted": summary.counted}
    environment.filters["figure"] = headroom_messages.figure
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    # If there are too many to list, a rollback matters more than one more kind of skip.
    causes = sorted(run.causes.values(), key=lambda cause: cause.action in ("skip", "rescale"))
    return environment.from_string(template).render(
        title=title,
        run=run,
        start=run.starts[-1],
        counts={action: len(run.marks.get(action, ())) for action in summary.NOUNS},
        observed={action: len(run.observed_marks.get(action, ())) for action in summary.NOUNS},
        nouns=summary.NOUNS,
        colours=chart.COLOURS,
        charts={"wide": chart.draw(run), "narrow": chart.draw(run, chart.NARROW)},
        fp16_limit=FP16_LIMIT,
        serving=_serving(run),
        causes=sorted(causes[:_MOST_CAUSES], key=lambda cause: cause.first),
        unlisted=sum(cause.count for cause in causes[_MOST_CAUSES:]),
        longest_text=_LONGEST_TEXT,
        snippet=_snippet(run),
        root_note=summary.ROOT_NOTE if ROOT in run.promotions else None,
    )


def _serving(run: Run) -> str | None:
    if (last := run.audited) is None or last.dtype != "bf16":
        return None
    return headroom_messages.serving_in_fp16(
        last.step, last.peaks, last.unfit, last.unfit_count, run.rules
    )


def _snippet(run: Run) -> str:
    """After an observed run, these are the settings of a protected one."""
    start = run.starts[-1]
    keywords = {"dtype": start.dtype, **start.settings}
    keywords.pop("observe", None)
    promoted = [*run.promotions, *(run.advised if start.observed else ())]
    rules = exclude_rules(keywords.pop("exclude"), promoted, run.rules)
    lines = [f"    {name}={_literal(value)}," for name, value in keywords.items()]
    if rules:
        lines += ["    exclude=[", *(f"        {_literal(rule)}," for rule in rules), "    ],"]
    return "\n".join(["SafeMixedPrecision(", *lines, ")"])


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
