"""Remember slow answers on disk. The cache is a convenience, so no fault of it is an error."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_LOCK_SECONDS = 300
_PROVISIONAL_SECONDS = 600


def remembered(
    key: Any,
    compute: Callable[[], Any],
    parse: Callable[[Any], T],
    lasts: Callable[[T], bool],
    refresh: bool = False,
) -> T:
    """Return `parse(compute())`. Of processes that ask at once, one computes and the rest wait.

    An answer that does not `last` is kept just long enough to serve those that waited.
    """
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    path = folder / "precision-plugin" / f"{digest[:32]}.json"

    def stored() -> T | None:
        with suppress(OSError, ValueError, TypeError):
            answer = parse(json.loads(path.read_bytes()))
            recent = time.time() - path.stat().st_mtime < _PROVISIONAL_SECONDS
            if answer and not refresh and (recent or lasts(answer)):
                return answer
        return None

    if (answer := stored()) is not None:
        return answer
    from filelock import FileLock  # slow to import, and not needed for a hit

    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a time-out is an OSError
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        if (answer := stored()) is not None:
            return answer
        computed = compute()
        with suppress(OSError):
            path.write_text(json.dumps(computed))  # half a file does not parse, and so is a miss
        return parse(computed)
