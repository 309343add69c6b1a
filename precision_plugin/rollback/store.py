"""The folder of checkpoints: writing one so that it is whole or absent, and finding the newest.

    checkpoint_dir/000007-step-3000/rank-0/manifest.json

The first number counts up, so "newest" does not depend on a clock or on a step counter. Each rank
renames its own part into place, and a checkpoint is whole when all the parts are there.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from precision_plugin.base.ranks import Ranks
from precision_plugin.errors import RecoveryError, SettingsError
from precision_plugin.reporting.incidents import logger
from precision_plugin.reporting.restore_messages import passed_over

FORMAT = 1

_NAME = re.compile(r"(\d{6,})-step-\d+")
_MANIFEST = "manifest.json"
_HELD = "held"
_MOST_RANKS = 2**20
_LARGEST_MANIFEST = 2**24
_UNREADABLE = (RecursionError, OSError, ValueError, LookupError, TypeError)


class _Fault(NamedTuple):
    """Why a checkpoint cannot be loaded."""

    text: str
    is_damage: bool = True
    """False for a write that never finished, which any kill can leave behind."""


class Store:
    """Writes checkpoints in the background, deletes old ones, and finds the newest whole one."""

    def __init__(self, folder: Path, ranks: Ranks, keep: int = 2) -> None:
        self.folder, self._ranks, self._keep = folder, ranks, keep
        self._run = secrets.token_hex(8)
        """Marks this run's checkpoints. Those of other runs are never deleted."""
        self._serial = 0
        """The highest number of a checkpoint, when the ranks last agreed on it."""
        self._damaged: set[Path] = set()
        self._writing: Future[str | None] | None = None

    def check_access(self) -> None:
        """Say at the start what would otherwise be learned at the first checkpoint."""
        with ExitStack() as stack:
            name = None
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                token = stack.enter_context(
                    tempfile.NamedTemporaryFile(dir=self.folder, prefix=".")
                )
                name = Path(token.name).name
            except OSError as error:
                logger.error("No checkpoint can be written in %s: %s", self.folder, error.strerror)
            name, self._run, self._serial = self._ranks.broadcast_object(
                (name, self._run, self._highest_serial())
            )
            if name is not None and not self._ranks.all((self.folder / name).exists()):
                raise SettingsError(
                    f"checkpoint_dir must be one folder that every rank sees. Rank "
                    f"{self._ranks.rank} was given {self.folder}."
                )

    def listing(self) -> list[Path]:
        """Return the checkpoints, whole or not, oldest first."""
        found = {path: _NAME.fullmatch(path.name) for path in self.folder.glob("*-step-*")}
        return [path for _, path in sorted((int(m[1]), p) for p, m in found.items() if m)]

    def write(
        self, step: int, fill: Callable[[Path], None], together: bool = True
    ) -> tuple[Path, Future[str | None]]:
        """Have `fill` write this rank's part in the background. The future says what went wrong.

        Unless they are `together`, the ranks come to the same name without communicating.
        """
        self.wait()
        if together or self._ranks.size == 1:
            self._serial = self._ranks.broadcast_object(self._highest_serial())
        self._serial += 1
        name = f"{self._serial:06}-step-{step}"
        pool = ThreadPoolExecutor(1, "precision-plugin")  # Python waits for it before exiting
        self._writing = pool.submit(self._write, self.folder / name, fill)
        pool.shutdown(wait=False)
        return self.folder / name, self._writing

    def hold(self, step: int) -> Path | None:
        """Keep this run's newest checkpoint up to `step`, in place of any that was held before."""
        self.wait()
        if self._ranks.rank > 0:
            return None
        own = [path for path in self.listing() if self._is_whole_and_ours(path)]
        if not (earlier := [p for p in own if int(p.name.rpartition("-")[2]) <= step]):
            return None
        try:
            (earlier[-1] / _HELD).touch()
            for path in set(own) - {earlier[-1]}:
                (path / _HELD).unlink(missing_ok=True)
        except OSError as error:
            logger.error("%s could not be marked as held: %s", earlier[-1], error)
            return None
        return earlier[-1]

    def release(self) -> None:
        """Let the checkpoint that was held go, when the next one has been written."""
        self.wait()
        for path in self.listing() if self._ranks.rank == 0 else ():
            if (path / _HELD).exists() and self._is_whole_and_ours(path):
                with suppress(OSError):
                    (path / _HELD).unlink()

    def count_runs(self) -> int:
        """Return how many runs have a checkpoint in the folder."""
        runs = set()
        for path in self.listing():
            with suppress(*_UNREADABLE):
                runs.add(_manifest(path / "rank-0")["run"])
        return len(runs)

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def newest_whole(self) -> list[Path] | None:
        """Return the parts, by rank, of the newest checkpoint whose checksums hold."""
        self.wait()
        self._ranks.sync()
        damage = []
        for name in reversed(self._ranks.broadcast_object([path.name for path in self.listing()])):
            path = self.folder / name
            if (fault := self._ranks.first(self._find_fault(path))) is None:
                self._run = _manifest(path / "rank-0")["run"]
                return parts_of(path)
            logger.warning("%s", passed_over(path, fault.text))
            self._damaged.add(path)
            damage += [f"{name}: {fault.text}"] if fault.is_damage else []
        if damage:
            raise RecoveryError(
                f"Every checkpoint in {self.folder} is damaged ({damage[0]}). To start afresh, "
                "move them away."
            )
        return None

    def find_fault(self, path: Path) -> str | None:
        """Say why a rollback may not load it. Each rank checks its share of the parts."""
        if (fault := self._find_fault(path)) is not None:
            return fault.text
        return None if self._is_whole_and_ours(path) else "it is another run's"

    def _write(self, path: Path, fill: Callable[[Path], None]) -> str | None:
        part = path / f"rank-{self._ranks.rank}"
        draft = part.with_suffix(".partial")
        try:
            path.mkdir(parents=True, exist_ok=True)
            draft.mkdir()
            fill(draft)
            about = {"format": FORMAT, "run": self._run, "ranks": self._ranks.size}
            manifest = about | {"sha256": _digests(draft)}
            (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
            _flush(*draft.rglob("*"), draft)
            draft.rename(part)
            _flush(path, self.folder)
        except Exception as error:  # training goes on, and the next write may work
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                path.rmdir()
            # torch answers a failed write with an error of its own, which hides the cause.
            hidden = isinstance(error, RuntimeError) and isinstance(error.__context__, OSError)
            cause = error.__context__ if hidden else error
            failure = f"{path} could not be written: {cause}"
            logger.error("%s\n  Earlier checkpoints are untouched.", failure, extra={"own": True})
            return failure
        logger.info("Wrote %s.", path)
        if self._ranks.rank == 0:
            self._prune()
        return None

    def _prune(self) -> None:
        """Keep this run's newest whole checkpoints, all that came after them, and the held one."""
        whole = 0
        for path in reversed(self.listing()):
            if (sound := self._is_whole_and_ours(path)) is None:
                continue
            if whole >= self._keep and not (path / _HELD).exists():
                shutil.rmtree(path, ignore_errors=True)
            whole += sound

    def _is_whole_and_ours(self, path: Path) -> bool | None:
        """None means that it is another run's, or that there is no telling whose it is."""
        try:
            if _manifest(path / "rank-0")["run"] != self._run:
                return None
            return path not in self._damaged and all(map(Path.is_dir, parts_of(path)))
        except FileNotFoundError:
            return False
        except _UNREADABLE:
            return None

    def _highest_serial(self) -> int:
        return max((int(path.name.partition("-")[0]) for path in self.listing()), default=0)

    def _find_fault(self, path: Path) -> _Fault | None:
        """Check this rank's share of the parts."""
        try:
            if not (path / "rank-0").is_dir() or not all(map(Path.is_dir, parts_of(path))):
                return _Fault("its write was not finished", is_damage=False)
            if (path / f"rank-{len(parts_of(path))}").exists():
                raise ValueError(f"{_MANIFEST} has been altered")
            for part in parts_of(path)[self._ranks.rank :: self._ranks.size]:
                expected, found = _manifest(part)["sha256"], _digests(part)
                for name in sorted(expected.keys() | found.keys()):
                    if expected.get(name) != found.get(name):
                        return _Fault(f"{part.name}/{name} does not match its checksum")
        except SettingsError:
            raise
        except (*_UNREADABLE, AttributeError) as error:
            return _Fault(f"it cannot be read ({error!r})")
        return None


def _manifest(part: Path) -> Any:
    with (part / _MANIFEST).open("rb") as file:
        manifest = json.loads(file.read(_LARGEST_MANIFEST))
    if type(manifest["format"]) is int and manifest["format"] > FORMAT:
        raise SettingsError(
            f"{part.parent} has format {manifest['format']!r}, and this version of "
            f"precision-plugin reads format {FORMAT}. Upgrade it."
        )
    run, ranks = manifest["run"], manifest["ranks"]
    is_sound = isinstance(run, str) and type(ranks) is int and 0 < ranks <= _MOST_RANKS
    if manifest["format"] != FORMAT or not is_sound:
        raise ValueError(f"{_MANIFEST} has been altered")
    return manifest


def parts_of(path: Path) -> list[Path]:
    return [path / f"rank-{rank}" for rank in range(_manifest(path / "rank-0")["ranks"])]


def _digests(part: Path) -> dict[str, str]:
    digests = {}
    for path in sorted([*part.glob("state.pt"), *part.glob("shards/*")]):
        with path.open("rb") as file:
            name = path.relative_to(part).as_posix()
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
