"""Restore points, the evidence that a run needs one, and checkpoints. Start at `manager.py`."""
