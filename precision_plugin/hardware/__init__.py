"""What this machine can run, and the dtype that follows from it."""
