"""What is said about restore points: which there are, which is kept, and which is passed over."""

from collections.abc import Sequence
from pathlib import Path

ASKED_FOR = "guard.rollback() was called."
NOWHERE = "There is no snapshot or good checkpoint to go back to."
NOT_FINITE_AT_THE_END = "The run has ended, and the other ranks did not come to roll that back."


def in_force(
    snapshots: int, steps: int, folder: Path | None, lack: str | None, files: str | None
) -> str:
    """`lack` says why two snapshots are not in memory, and `files` what the framework saves."""
    cost = f"A rollback could lose {steps:,} steps."
    if lack is None:
        return f"Two snapshots are kept in host memory. {cost}"
    why = f"The {lack}." if lack.startswith("snapshots") else f"No snapshots are in memory: {lack}."
    if folder is not None:
        return f"{why}\n  They are kept in {folder}. {cost}"
    if snapshots:
        return f"{why}\n  One snapshot is kept in place of two. {cost}"
    if files is not None:
        return f"{why}\n  A rollback goes back to {files}."
    return f"{why}\n  Rollback is off. Set checkpoint_dir to keep them on the disk."


def loaded_from(path: str, left_out: Sequence[str]) -> str:
    lines = [f"That state was loaded from {path}."]
    if left_out:
        lines.append(f"It does not hold {', '.join(left_out)}, which did not go back.")
    return "\n  ".join(lines)


def too_far(path: str, lost: int) -> str:
    return (
        f"The model holds the last good state, from {path}, but that is {lost:,} steps back.\n"
        "  Resume from that file, so that the data and the schedule go back too."
    )


def nowhere_to_go(why: str, has_files: bool, faults: Sequence[str], is_torn: bool) -> str:
    lines = [f"There is no snapshot to go back to: {why}."]
    if faults:
        lines += ["No checkpoint of this run could be used.", *faults]
    elif has_files:
        lines.append("Nor is there a checkpoint of this run that has the optimizer's state.")
    if is_torn:
        lines.append("The model and the optimizer may now hold a part of one. Do not save them.")
    return "\n  ".join(lines)


def passed_over(path: str | Path, fault: str) -> str:
    return f"The checkpoint {path} is passed over: {fault}."


def cannot_be_loaded(error: BaseException) -> str:
    headline = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"it cannot be loaded ({headline})"


def changed_since(part: str) -> str:
    return f"{'it' if part == '.' else part} has been changed or removed since this run saved it"


def not_as_saved(name: str) -> str:
    return f"{name} in it is not what this run saved"


def kept(path: str) -> str:
    return f"{path} is kept, since the run may be diverging."


def set_aside(path: str, aside: str) -> str:
    return f"What was in {path} is kept as {aside}, since the run may be diverging."
