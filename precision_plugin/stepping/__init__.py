"""One training step: attempt, triage, act. Every entry point is built from these parts."""
