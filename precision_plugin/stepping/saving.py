"""Turn what a run has learned into a `Saved`, and back."""

from typing import TYPE_CHECKING

from precision_plugin.numerics.regions import promoted_in
from precision_plugin.recovery.saved import Saved

if TYPE_CHECKING:
    from precision_plugin.stepping.supervisor import Supervisor


def save(run: "Supervisor") -> Saved:
    return Saved(
        step=run.step,
        dtype=run.choice.dtype,
        hardware=run.choice.hardware,
        scale=run.scale,
        plan=run.regions.plan,
        lr_factor=run.recourse.lr_factor,
        budgets=run.recourse.budgets.copy(),
        counts=dict(run.log.counts),
    )


def load(run: "Supervisor", saved: Saved) -> None:
    run.keep_up()
    saved.check_against(run.tree)
    run.choice.announce_change(saved.dtype, saved.hardware)
    run.step, run.dropped_in_a_row = saved.step, 0
    run.log.counts.clear()
    run.log.counts.update(saved.counts)
    if saved.dtype == run.regions.dtype:
        run.scale = run.scale.at(saved.scale.value, saved.scale.good_steps)
    run.regions.apply(saved.plan)
    run.log.note_promoted(run.step, promoted_in(saved.plan))
    run.recourse.start_from(saved)
