"""The three ways to drive a step. Each turns its work into an `Attempt`."""
