"""Run the user's code again, and leave no trace of it. Start reading at `replay.py`."""
