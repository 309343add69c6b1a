"""What the guard says when it is the guard that failed."""

from precision_plugin.reporting.messages import headline


class GuardFailure(Exception):
    """A failure that its raiser can explain better than the exception that caused it."""


def failed(means: str, why: Exception | str, loss: str) -> str:
    """`loss` says what goes undone without the `means`."""
    cause = why if isinstance(why, str | GuardFailure) else headline(why)
    return (
        f"the guard's {means} failed: {cause}\n"
        f"  The run goes on as it would without it, so {loss}.\n"
        "  The precision_plugin logger has any traceback at DEBUG."
    )


def given_up(means: str, times: int, loss: str) -> str:
    return f"The {means} failed {times} times in a row and was given up, so {loss}."
