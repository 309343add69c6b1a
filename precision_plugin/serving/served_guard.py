"""The handle that `protect` gives back for a model with no optimizer."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from typing_extensions import override

from precision_plugin import config
from precision_plugin.base.model import Models
from precision_plugin.errors import PrecisionError
from precision_plugin.guard import Guard
from precision_plugin.reporting import serving_messages
from precision_plugin.reporting.incidents import Incident, Listener, logger
from precision_plugin.serving.server import Server

_IN_USE = ("dtype", "exclude", "observe", "heal", "audit", "plan", "log_dir")


def serve(models: Models, keywords: Mapping[str, Any]) -> Guard:
    settings = config.resolve(keywords)
    if unused := [name for name in keywords if name not in _IN_USE]:
        logger.warning("%s", serving_messages.unused_settings(unused))
    return ServedGuard(Server(models, settings))


class ServedGuard(Guard):
    """Has all of `Guard` that is not about training. An incident's `step` counts model calls."""

    def __init__(self, server: Server) -> None:
        self._server = server

    @property
    def _loop(self) -> NoReturn:  # type: ignore[override]
        raise PrecisionError(serving_messages.NO_OPTIMIZER)

    @property
    @override
    def promoted(self) -> list[str]:
        return self._server.promoted

    @property
    @override
    def incidents(self) -> list[Incident]:
        return list(self._server.log.incidents)

    @property
    @override
    def dtype(self) -> torch.dtype:
        return self._server.precision.weights_dtype()

    @property
    @override
    def loss_scale(self) -> float:
        return 1.0

    @override
    def on_incident(self, function: Listener) -> Listener:
        self._server.log.listen(function)
        return function

    @override
    def save_plan(self, path: str | os.PathLike[str]) -> Path:
        return self._server.save_plan(path)

    @override
    def close(self) -> None:
        self._server.close()
