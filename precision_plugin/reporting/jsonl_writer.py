"""Write `incidents.jsonl`. docs/formats.md defines its rows."""

import json
import os
from collections import deque
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from precision_plugin.settings import NAMES, Settings

FORMAT = 1
FILE_NAME = "incidents.jsonl"

_BACKLOG = 1000
_LAZY_BACKLOG = 25_000
"""Enough for the spans, rescales and audits of ten million healthy steps."""


class JsonlWriter:
    """Rows wait, up to a limit, until there is a file that takes them. None is held open."""

    is_lazy = False
    """Whether the rows wait until the run has something to report."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self._backlog: deque[dict[str, Any]] = deque()

    def start(
        self, folder: Path | None, settings: Settings, choice: dict[str, Any], lazy: bool
    ) -> None:
        if self.is_lazy:
            self._backlog.clear()  # the last stretch was healthy, and needs no record
        self.path = folder and folder / FILE_NAME
        self.is_lazy = lazy and self.path is not None and not os.path.exists(self.path)
        if self.path is not None:
            time = datetime.now(UTC).isoformat(timespec="seconds")
            header = {"type": "start", "format": FORMAT, "time": time, **choice}
            self._backlog.appendleft(header | {"settings": keywords(settings)})

    def add(self, row: dict[str, Any]) -> None:
        if len(self._backlog) < (_LAZY_BACKLOG if self.is_lazy else _BACKLOG):
            self._backlog.append(row)

    def flush(self) -> None:
        if self.path is None or self.is_lazy or not self._backlog:
            return
        if self._backlog[0]["type"] == "start":
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a write was cut off
                    file.write(b"\n")
            while self._backlog:
                file.write(f"{json.dumps(self._backlog[0], allow_nan=False)}\n".encode())
                file.flush()
                self._backlog.popleft()


def keywords(settings: Settings) -> dict[str, Any]:
    """Return the settings, other than the dtype, that differ from their defaults, as plain data."""
    return {
        field.name: _plain(value)
        for field in fields(settings)
        if field.name in NAMES
        if field.name != "dtype" and (value := getattr(settings, field.name)) != field.default
    }


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, type):
        return value.__name__
    return str(value) if isinstance(value, Path) else value
