"""A loop that the user owns, where only the model calls can be run again. Start at `loop.py`."""
