"""A set-up that stock can train and we cannot protect goes on as stock's, with one warning."""

import torch

from precision_plugin.base.ranks import process_rank
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.reporting.incidents import logger, speak_for
from precision_plugin.settings import Settings

NOT_PROTECTED = "This run is not protected, and trains as it would in stock"


def idle_run(
    obstacle: str,
    dtype: torch.dtype | None,
    rank: int | None = None,
    missing: str = NOT_PROTECTED,
) -> ModelRegistry:
    """Warn, and return a run that holds nothing, so that the code which uses a guard still runs."""
    settings = Settings(dtype=dtype, preferred=torch.float32, alone=True)
    registry = ModelRegistry(settings, torch.device("cpu"))
    speak_for((process_rank() or 0) if rank is None else rank)
    logger.warning("%s.\n  %s", missing, obstacle)
    return registry
