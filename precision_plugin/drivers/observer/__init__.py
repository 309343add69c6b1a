"""A run with `observe=True`: see [Note: observing], in `loop.py`."""
