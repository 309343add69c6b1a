"""What a run leaves behind: the journal, the failing batches and a last message."""

import logging
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from precision_plugin.reporting import observed_messages
from precision_plugin.reporting.batches import BatchStore, MicroBatches
from precision_plugin.reporting.downsampling import Downsampler
from precision_plugin.reporting.headroom import Headroom
from precision_plugin.reporting.headroom_messages import serving_in_fp16
from precision_plugin.reporting.jsonl_writer import JsonlWriter, keywords
from precision_plugin.reporting.summary import NOTHING_APPLIED, REPAIRS, needed_repair, summary
from precision_plugin.settings import Settings

logger = logging.getLogger("precision_plugin")

_MOST_UNSUMMED = 1000


class RunFolder:
    """No failure to write ends a run. It holds only plain data, so it can be pickled."""

    _any_applied = _any_dropped = False
    """Of the steps since `start`."""
    _headroom: Headroom | None = None
    """The latest since `start`."""

    def __init__(self, counts: Mapping[str, int]) -> None:
        self._counts = counts
        self._writer = JsonlWriter()
        self._spans = Downsampler()
        self._unsummed: list[tuple[int, float, float, float]] = []
        """The figures of the latest steps. While there is no file, they can wait."""
        self._batches: BatchStore | None = None
        self._exclude: list[str] = []
        self._rules: dict[str, str] = {}
        self._promoted: dict[str, None] = {}
        self.closing_notes: list[str] = []
        """Lines for the summary."""
        self._failed_steps = 0
        """Those of an observed run that were not finite, other than by an overflow of the scale."""
        self._is_observing = False
        self._steps = 0
        self._has_news = False
        self._write_failed = False

    def start(
        self,
        settings: Settings,
        default_dir: str | None,
        choice: dict[str, Any],
        rank: int,
        rules: dict[str, str],
        has_logger: bool,
    ) -> None:
        """A framework's own folder gets a file at once only if its logger is writing ours too."""
        self._sum_up_steps()
        self._rules, header = rules, choice | ({"rules": rules} if rules else {})
        self._is_observing = settings.observe
        header = header | {"observed": True} if settings.observe else header
        folder = settings.log_dir or _local(default_dir)
        lazy = settings.log_dir is None and not (has_logger and settings.log_metrics)
        self._writer.start(folder if rank == 0 else None, settings, header, lazy)
        self._batches = BatchStore(settings.log_dir, rank) if settings.log_dir else None
        self._exclude = keywords(settings).get("exclude", [])
        self._has_news, self._any_applied, self._any_dropped = True, False, False
        self._headroom = None
        self._write()

    def add_step(self, step: int, loss: float, scale: float, grad_norm: float) -> None:
        self._steps, self._any_applied = step + 1, True
        self._unsummed.append((step, loss, scale, grad_norm))
        is_read = self._writer.path is not None and not self._writer.is_lazy
        if is_read or len(self._unsummed) >= _MOST_UNSUMMED:
            self._sum_up_steps()

    def add_failed_step(self, step: int) -> None:
        self._steps, self._failed_steps = step + 1, self._failed_steps + 1

    def add_incident(self, row: dict[str, Any]) -> None:
        self._sum_up_steps()
        self._steps, self._has_news = row["step"] + 1, True
        if row["action"] == "promote" and row["module"] is not None:
            self._promoted[row["module"]] = None
        self._any_dropped |= row["action"] in ("skip", "rollback", "rescale")
        if self._writer.is_lazy and row["action"] in REPAIRS:
            self._writer.is_lazy = False
            self._write()
        changes_model = row["action"] in ("promote", "rollback")
        self._write(self._spans.cut() if changes_model else None, row)

    def add_headroom(self, headroom: Headroom) -> None:
        before, self._headroom = self._headroom, headroom
        self._sum_up_steps()
        self._write(headroom.row(before))

    def set_promoted(self, step: int, promoted: list[str]) -> None:
        if promoted != list(self._promoted):
            self._sum_up_steps()
            self._promoted = dict.fromkeys(promoted)
            self._write({"type": "promoted", "step": step, "promoted": promoted})

    def add_batch(self, step: int, micro_batches: MicroBatches) -> None:
        if self._batches is not None:
            with self._writing(self._batches.folder):
                self._batches.keep(step, micro_batches)

    def end(self, steps: int, promoted: list[str] | None) -> None:
        """Sum up, unless nothing has happened since the last time. None is for "not known"."""
        if not self._has_news:
            return
        self._sum_up_steps()
        self._steps, self._has_news = steps, False
        if promoted is not None:
            self._promoted = dict.fromkeys(promoted)
        self._write(self._spans.cut(), {"type": "end", "step": steps, "promoted": promoted})
        sum_up = observed_messages.summary if self._is_observing else summary
        text = sum_up(steps, self._counts, self._exclude, list(self._promoted), self._rules)
        if self._failed_steps:
            text += f"\n  {observed_messages.failed_steps(self._failed_steps)}"
        text += "".join(f"\n  {note}" for note in self.closing_notes)
        if (last := self._headroom) is not None and last.dtype is torch.bfloat16:
            unfit = last.unfit
            text += f"\n  {serving_in_fp16(last.step, last.peaks, unfit, len(unfit), self._rules)}"
        if self._batches is not None and self._batches.used:
            text += f"\n  The first failing batches are in {self._batches.folder}"
        written = not (self._write_failed or self._writer.is_lazy)
        if (path := self._writer.path) is not None and written:
            text += f"\n  To see the run: precision-plugin report {shlex.quote(str(path.parent))}"
        is_awaited = self._is_observing or needed_repair(self._counts)
        level = logging.WARNING if is_awaited else logging.INFO
        if self._any_dropped and not self._any_applied:
            level, text = logging.ERROR, f"{text}\n  {NOTHING_APPLIED}"
        self._any_dropped = False
        logger.log(level, "%s", text)

    def abandon(self, owner_pid: int) -> None:
        """End a run that nobody closed. A fork's copy of it has nothing to add."""
        if os.getpid() == owner_pid:
            self.end(self._steps, None)

    def _sum_up_steps(self) -> None:
        figures, self._unsummed = self._unsummed, []
        if spans := [span for each in figures if (span := self._spans.add(*each))]:
            self._write(*spans)

    def _write(self, *rows: dict[str, Any] | None) -> None:
        for row in filter(None, rows):
            self._writer.add(row)
        with self._writing(self._writer.path):
            self._writer.flush()

    @contextmanager
    def _writing(self, path: Path | None) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch.save raises the latter on a full disk
            if not self._write_failed:
                logger.warning(
                    "%s could not be written: %s\n  Training goes on, with gaps in its record.",
                    *(path, str(error)),
                )
            self._write_failed = True


def _local(folder: str | None) -> Path | None:
    if folder is None:
        return None
    if "://" in str(folder):
        logger.info("The run's folder is remote. Set log_dir to a local one to keep a record.")
        return None
    return Path(folder).expanduser().absolute()
