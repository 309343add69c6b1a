"""A function that does its own backwards and optimizer steps. Start reading at `step.py`."""
