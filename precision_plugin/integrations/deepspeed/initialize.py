"""Make an engine that is protected from the start."""

import base64
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import deepspeed

from precision_plugin import config
from precision_plugin.errors import SettingsError
from precision_plugin.integrations.deepspeed import engine, sections

_stock = inspect.unwrap(deepspeed.initialize)


def initialize(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Like `deepspeed.initialize`, with the dtype chosen first. The guard is `engine.guard`."""
    call = inspect.signature(_stock).bind(*args, **kwargs)
    given = call.arguments
    source = given.get("config") or given.pop("config_params", None)
    parsed = given.get("args")
    if source is None and (source := getattr(parsed, "deepspeed_config", None)) is not None:
        given["args"] = type(parsed)(**vars(parsed) | {"deepspeed_config": None})
    if source is None:
        raise SettingsError("Give a DeepSpeed config, as `config` or as args.deepspeed_config.")
    given["config"] = dict(source if isinstance(source, Mapping) else _open(source))
    # The ranks must be able to talk before they can agree on a dtype.
    deepspeed.init_distributed(
        distributed_port=given.get("distributed_port", deepspeed.TORCH_DISTRIBUTED_DEFAULT_PORT),
        dist_init_required=given.get("dist_init_required"),
    )
    settings = sections.settle(given["config"], {})
    made: tuple[Any, ...] = _stock(*call.args, **call.kwargs)
    engine.attach(made[0], settings)
    return made


def _open(source: Any) -> Mapping[str, Any]:
    """DeepSpeed takes the path of a file, or its contents in base64, as its autotuner passes."""
    try:
        found = config.read_json(source)
    except (OSError, ValueError, RecursionError) as error:
        found = None
        with suppress(TypeError, ValueError):
            found = config.parse_json(base64.urlsafe_b64decode(source).decode())
        if not (isinstance(found, Mapping) and found):
            raise SettingsError(f"{source}: {error}") from error
    if not isinstance(found, Mapping):
        raise SettingsError(f"{source} must hold a JSON object.")
    return found


initialize.__signature__ = inspect.signature(_stock)  # type: ignore[attr-defined]
