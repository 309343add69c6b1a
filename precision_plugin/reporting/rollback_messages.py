"""What is said about divergence, rollbacks and checkpoints."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from torch.optim import Optimizer

EXPLODED = "the weights have blown up: a snapshot does far better on two batches."
OUTGROWN = "step after step fails, and the weights have grown a hundredfold since the snapshot."
OVERFLOWED_AND_OUTGROWN = (
    "the model overflowed, and its weights have grown a hundredfold since the snapshot."
)
INTERRUPTED = "a rollback was interrupted."
LAST_NOT_SAVED = "the checkpoint that is due was not written, since the run may be diverging."
EDIT_ACCEPTED = "weights were changed outside the optimizer. No rollback will go back past here."
NOT_SAVED = "The model holds the last good state, but it could not be saved."

_WORTH_SAYING = 1.5


def leap(level: float, loss: float, by_gradient: bool) -> str:
    proof = "a snapshot does far better both on this batch and on an earlier one"
    if by_gradient:
        proof = "it stays there, and the gradient blames the updates since the snapshot"
    return f"the loss rose from about {level:.4g} to {loss:.4g}, and {proof}."


def burst(step: int, rates: tuple[float, float], harm: str, growth: float) -> str:
    jump = f"the learning rate jumped from {rates[0]:.3g} to {rates[1]:.3g} at step {step}"
    return "\n  ".join([f"{jump}, and {harm}.", *_grown(growth)])


def not_back(level: float, loss: float) -> str:
    return f"the loss has not come back: it was about {level:.4g}, and is {loss:.4g}"


def blamed_for(share: float) -> str:
    return f"the gradient blames those updates for about {min(share, 1):.0%} of the loss since"


def loss_rose(
    *,
    steps: tuple[int, int],
    losses: tuple[float, float],
    learning_rates: tuple[float, float],
    growth: float,
    overflows: int,
) -> str:
    """Each pair is the figure at the snapshot, and then the one in the rise."""
    lines = [
        f"the loss rose from about {losses[0]:.4g} to {losses[1]:.4g}, starting at step "
        f"{steps[1]}, and the gradient blames the updates since step {steps[0]}."
    ]
    if learning_rates[1] > _WORTH_SAYING * learning_rates[0]:
        lines.append("The learning rate went from {:.3g} to {:.3g}.".format(*learning_rates))
    lines += _grown(growth)
    if overflows > 1:
        lines.append(f"The model overflowed in {overflows} of these steps.")
    return "\n  ".join(lines)


def _grown(growth: float) -> list[str]:
    said = f"The weights have grown to {growth:.2g} times their size."
    return [said] if growth > _WORTH_SAYING else []


def rest_of_burst(step: int, rates: tuple[float, float], longest: int) -> str:
    return (
        f"The learning rate jumped to {rates[1]:.3g} at step {step}. While it stays up, for at "
        f"most {longest} steps, updates use the {rates[0]:.3g} from before."
    )


def spike(level: float, loss: float) -> str:
    return (
        f"the loss jumped from about {level:.4g} to {loss:.4g}, "
        'and divergence="eager" leaves out such updates.'
    )


def may_be_diverging(cause: str, mode: str, held: Path | None) -> str:
    lines = [cause, "The run may be diverging. Nothing was rolled back."]
    if held is not None:
        lines.append(f"{held} is from before that, and will not be deleted.")
    if mode != "eager":
        lines.append('To act on such evidence: divergence="eager"')
    return "\n  ".join(lines)


def rolled_back(cause: str, step: int, deliberate: bool, lr_factor: float, for_good: bool) -> str:
    """`deliberate` says that the user may have meant what was undone."""
    lines = [
        cause,
        f"Model and optimizer are back where they were before step {step}. "
        "The data and the schedule go on.",
    ]
    if for_good:
        lines.append(f"This came after a back-off was undone. {backed_off(lr_factor)} That stays.")
    elif lr_factor != 1:
        lines.append(f"This came soon after another rollback. {backed_off(lr_factor)}")
    if deliberate:
        lines.append("If you changed the weights or the loss on purpose, call guard.accept() then.")
    return "\n  ".join(lines)


def backed_off(lr_factor: float) -> str:
    return f"Updates now use {lr_factor:g} times the scheduled learning rate."


def buffers_restored(cause: str, count: int, step: int) -> str:
    which = "It is" if count == 1 else f"It and {count - 1} more such buffers are"
    return f"{cause}\n  {which} back as before step {step}. The weights are unchanged."


def advice(optimizers: Iterable[Optimizer], lr_factor: float) -> str:
    """Say what most likely keeps a run diverging, and what to try."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if any(group.get("eps") == 0 for group in groups):
        return "The likely cause is the optimizer's eps of 0, which allows 0 / 0. Try 1e-8."
    rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
    tried = f", which is {max(rates):g}" if rates else ""
    tried += f" (and {lr_factor:g} times that was tried)" if lr_factor != 1 else ""
    return (
        f"The likely cause is the learning rate{tried}. Try a lower learning rate, a longer "
        "warm-up or gradient clipping."
    )


def maybe_another_run(checkpoint: Path, signs: Sequence[str]) -> str:
    return (
        f"resume() took {checkpoint}, which may be another run's: {', and '.join(signs)}.\n"
        "  Give each run a checkpoint_dir of its own."
    )
