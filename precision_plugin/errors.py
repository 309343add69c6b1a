"""The errors that this library raises."""

import difflib
from collections.abc import Iterable

_LONGEST_TYPED = 500


class PrecisionError(Exception):
    """The root of every error raised by this library."""


class SettingsError(PrecisionError, ValueError):
    """A setting, model or optimizer cannot work as given."""


class RecoveryError(PrecisionError):
    """The run keeps failing, and no repair helps."""


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests near matches, with a leading space, or nothing."""
    if len(typed) > _LONGEST_TYPED:  # the comparison is quadratic
        return ""
    near = difflib.get_close_matches(typed, sorted(set(choices)), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
