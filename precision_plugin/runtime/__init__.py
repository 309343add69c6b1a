"""The core of a protected run: its state, one attempt at a step, and what a fault means."""
