"""What `audit` returns, and how it looks in a terminal and a notebook."""

import html
import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from precision_plugin.base.model import ROOT
from precision_plugin.settings import DTYPE_NAMES

_SHOWN = 10
"""How many of the worst modules each column brings into the table."""
_HEADINGS = ("module", "error", "headroom", "underflow", "")


@dataclass(frozen=True)
class ModuleAudit:
    """The worst figures over a module's calls. None where there was nothing to measure."""

    error: float | None
    """The relative error of its output against fp32, with what it inherited."""
    headroom: float
    """65,504 divided by the largest magnitude of its output in fp32. Below 1, fp16 overflows."""
    underflow: float | None
    """The share of its output's gradient that is lost to underflow."""


@dataclass(frozen=True, repr=False)
class Audit:
    dtype: torch.dtype
    exclude: list[str]
    """The modules to keep in fp32, ready for the `exclude` setting."""
    modules: Mapping[str, ModuleAudit]
    """Every module that returned floats, in the order of return."""
    _notes: list[str] = field(default_factory=list)

    def __rich__(self) -> Any:
        from rich.console import Group
        from rich.text import Text

        return Group(Text(self._title()), self._table(), *map(Text, self._footer()))

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=120, force_jupyter=False, color_system=None).print(self._table())
        lines = [line.rstrip() for line in text.getvalue().splitlines()]
        return "\n".join([self._title(), *lines, *self._footer()])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "".join(row(cells, "td") for cells in self._rows())
        footer = html.escape("\n".join(self._footer()), quote=False)
        return (
            f"<table><caption>{html.escape(self._title())}</caption>"
            f"<thead>{row(_HEADINGS, 'th')}</thead><tbody>{body}</tbody></table><pre>{footer}</pre>"
        )

    def _table(self) -> Any:
        from rich.table import Column, Table
        from rich.text import Text

        name, *figures = _HEADINGS
        columns = [Column(each, justify="right", no_wrap=True) for each in figures]
        table = Table(Column(name, overflow="fold"), *columns, box=None)
        for cells in self._rows():
            table.add_row(*map(Text, cells), style="bold red" if cells[-1] else None)
        return table

    def _title(self) -> str:
        shown, count = len(self._rows()), len(self.modules)
        which = f"the worst {shown} of {count:,} modules" if shown < count else "by module"
        return f"{DTYPE_NAMES[self.dtype]} against fp32, {which}"

    def _rows(self) -> list[tuple[str, ...]]:
        rows = self.modules
        ranked = [
            sorted(rows, key=lambda name: -(rows[name].error or 0)),
            sorted(rows, key=lambda name: rows[name].headroom),
            sorted(rows, key=lambda name: -(rows[name].underflow or 0)),
        ]
        shown = {*self.exclude, *(name for names in ranked for name in names[:_SHOWN])}
        return [
            (
                name if name != ROOT else "(top level)",
                _share(row.error),
                f"{row.headroom:,.2f}x" if row.headroom < 1000 else ">1,000x",
                _share(row.underflow),
                "exclude" if name in self.exclude else "",
            )
            for name, row in rows.items()
            if name in shown or len(rows) <= len(ranked) * _SHOWN
        ]

    def _footer(self) -> list[str]:
        advice = f"exclude={json.dumps(self.exclude, ensure_ascii=False)}"
        if ROOT in self.exclude:
            advice += '\n"" is the whole model. Left to heal, a run promotes only its own ops.'
        return [*self._notes, advice if self.exclude else "Nothing to exclude."]


def _share(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2%}" if math.isfinite(value) else "not finite"
