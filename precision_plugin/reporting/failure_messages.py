"""What the guard says when it is the guard that failed."""

from precision_plugin.diagnosis.search import ReplayOutOfMemory
from precision_plugin.reporting.messages import describe


def failed(means: str, why: Exception | str, loss: str) -> str:
    """`loss` says what goes undone without the `means`."""
    if isinstance(why, ReplayOutOfMemory):
        seen = f"\n  {describe(why.origin)}" if why.origin else ""
        why = f"it ran out of memory, so no repair was proven. Try `exclude`.{seen}"
    elif isinstance(why, Exception):
        headline = str(why).partition("\n")[0]
        why = f"{type(why).__name__}: {headline}"
    return (
        f"the guard's {means} failed: {why}\n"
        f"  Training goes on as it would without it, so {loss}.\n"
        "  The precision_plugin logger has any traceback at DEBUG."
    )


def given_up(means: str, times: int, loss: str) -> str:
    return f"The {means} failed {times} times in a row and was given up, so {loss}."
