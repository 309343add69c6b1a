"""`precision_plugin.deepspeed.initialize`."""

from precision_plugin.integrations.deepspeed.initialize import initialize

__all__ = ["initialize"]
