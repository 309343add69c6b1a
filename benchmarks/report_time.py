"""Measure the record of a million steps, and the report of a log of a million lines."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from precision_plugin.reporting.headroom import Headroom
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.settings import Settings

MILLION = 1_000_000
CHOICE = {"dtype": "fp16", "hardware": ["none"], "reasons": [], "warnings": []}


def record(folder: Path) -> None:
    losses = [random.lognormvariate(0, 0.3) for _ in range(MILLION)]
    log = IncidentLog()
    log.open(Settings(log_dir=folder), None, CHOICE, rank=0)
    start = time.perf_counter()
    for step, loss in enumerate(losses):
        log.note_step(step, loss, 65536.0, 2 * loss)
        if step % 1000 == 0:
            peaks = {f"model.layers.{n}.mlp.down_proj": 900 * loss / n for n in range(1, 9)}
            log.note_headroom(Headroom(step, torch.float16, peaks, loss / 1000, []))
    each = (time.perf_counter() - start) / MILLION
    log.close(MILLION, [])
    written = (folder / "incidents.jsonl").read_bytes()
    print(
        f"A million steps: {each * 1e6:.2f} microseconds each, "
        f"{len(written.splitlines()):,} lines, {len(written) / 1e3:,.0f} kB"
    )


def inflate(folder: Path) -> None:
    """Go on to a million lines, of which one in ten is an incident. No real run writes so many."""
    path = folder / "incidents.jsonl"
    lines = path.read_text().splitlines()
    spans = [row for row in map(json.loads, lines) if row["type"] == "span"]
    skip = {"type": "incident", "action": "skip", "field": "batch['x']"}
    skip |= dict.fromkeys(["module", "op", "location"])
    with path.open("a") as file:
        for step in range(MILLION, 2 * MILLION - len(lines)):
            row = random.choice(spans) | {"step": step, "last": step, "count": 1}
            if step % 10 == 0:
                row = skip | {"step": step, "message": f"step {step}: batch['x'] holds NaN"}
            print(json.dumps(row), file=file)


def report(folder: Path, label: str) -> None:
    command = [sys.executable, "-c", "from precision_plugin.cli import main; main()"]
    start, before = time.perf_counter(), os.times()
    subprocess.run([*command, "report", folder], check=True, stdout=subprocess.DEVNULL)
    seconds, size = time.perf_counter() - start, (folder / "report.html").stat().st_size
    cpu = sum(os.times()[2:4]) - sum(before[2:4])  # the child's user and system time
    print(f"{label}: {seconds:.1f} s ({cpu:.1f} s of CPU), and a page of {size / 1e3:,.0f} kB")


with tempfile.TemporaryDirectory() as name:
    random.seed(0)
    record(Path(name))
    report(Path(name), "Its report")
    inflate(Path(name))
    report(Path(name), "The report of a million lines")
