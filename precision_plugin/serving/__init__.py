"""Protect a model that has no optimizer. Start reading at `server.py`."""
