"""`precision_plugin.deepspeed.initialize`."""

from importlib.util import find_spec

# A folder that happens to be called "deepspeed" has a spec too, but no origin.
if not getattr(find_spec("deepspeed"), "origin", None):
    raise ImportError("This needs DeepSpeed: pip install 'precision-plugin[deepspeed]'")

from precision_plugin.integrations.deepspeed.initialize import initialize

__all__ = ["initialize"]
