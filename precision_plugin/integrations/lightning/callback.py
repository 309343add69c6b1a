"""`SafePrecisionCallback`: the hooks that a precision plugin is not given."""

from typing import Any

from typing_extensions import override

from precision_plugin.errors import SettingsError
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.adapter import adapter_of
from precision_plugin.integrations.lightning.checkpoint_gate import note_resumed
from precision_plugin.training.run import Run


class SafePrecisionCallback(*compat.in_every_namespace("Callback")):  # type: ignore[misc]
    """Upcasts before a checkpoint is loaded, and logs the scale and the incident counts.

    A Trainer with `SafeMixedPrecision` adds one by itself, unless one is listed.
    """

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if (adapter := adapter_of(trainer.precision_plugin)) is None:
            raise SettingsError(
                "SafePrecisionCallback protects nothing by itself. "
                "Pass precision=SafeMixedPrecision() to the Trainer."
            )
        if stage == "fit":
            adapter.prepare_for_fit(pl_module)

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if (run := _run(trainer)) is not None and trainer.ckpt_path is not None:
            if run.settings.observe:
                run.after_load(trainer.global_step)
            else:
                note_resumed(run, trainer.ckpt_path)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if (run := _run(trainer)) is None:
            return
        if run.counters.last_was_undone:
            compat.hold_averages(trainer)
        if run.settings.log_metrics and not trainer.barebones and compat.is_logging_step(trainer):
            pl_module.log_dict(run.metrics(), on_step=True, on_epoch=False, batch_size=1)
        run.tell_listeners()

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if (run := _run(trainer)) is None:
            return
        run.before_save()  # no next step would notice damage
        for logger in trainer.loggers if run.settings.log_metrics else ():
            logger.log_metrics(run.metrics(), step=compat.logger_step(trainer))
        run.log.listeners.tell(run.ranks)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if (run := _run(trainer)) is not None:
            run.promotions.share()
            if not run.is_in_step:
                run.log.listeners.tell(run.ranks)

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # A device assert surfaces at the next host read, which may be in anyone's code.
        if (run := _run(trainer)) is not None:
            run.ledger.clean_up_after(exception)


def _run(trainer: Any) -> Run | None:
    adapter = adapter_of(trainer.precision_plugin)
    return adapter.run if adapter is not None and adapter.loop is not None else None
