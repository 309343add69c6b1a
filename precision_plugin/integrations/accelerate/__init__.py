"""Accelerate: a loop that the user owns, with the calls of an `Accelerator` routed to it."""
