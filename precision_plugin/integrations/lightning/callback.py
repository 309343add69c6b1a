"""`SafePrecisionCallback`: the hooks that a precision plugin is not given."""

from typing import Any

from precision_plugin.diagnosis import symptoms
from precision_plugin.errors import SettingsError
from precision_plugin.integrations.lightning import compat


class SafePrecisionCallback(*compat.in_every_namespace("Callback")):  # type: ignore[misc]
    """Upcasts before a checkpoint is loaded, and logs the scale and the incident counts.

    A Trainer with `SafeMixedPrecision` adds one by itself, unless one is listed.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        prepare = getattr(trainer.precision_plugin, "_prepare_for_fit", None)
        if prepare is None:
            raise SettingsError(
                "SafePrecisionCallback protects nothing by itself. "
                "Pass precision=SafeMixedPrecision() to the Trainer."
            )
        if stage == "fit":
            prepare(pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.precision_plugin.guard._run.dropped_in_a_row:
            compat.hold_averages(trainer)
        if not trainer.barebones and compat.is_logging_step(trainer):
            pl_module.log_dict(_figures(trainer), on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        plugin = trainer.precision_plugin
        plugin.guard._run.recourse.vet(plugin._latest)  # no next step would notice
        for logger in trainer.loggers:
            logger.log_metrics(_figures(trainer), step=compat.logger_step(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if (guard := trainer.precision_plugin._guard) is not None:
            guard._run.share_promotions()

    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # A device assert surfaces at the next host read, which may be in anyone's code.
        guard = getattr(trainer.precision_plugin, "_guard", None)
        if guard is not None and symptoms.is_fatal(exception):
            guard._run.recourse.rescue()


def _figures(trainer: Any) -> dict[str, float]:
    figures: dict[str, float] = trainer.precision_plugin.guard._run.figures()
    return figures
