"""The three ways to drive a step. Each fills in a `Step`, which the run's ledger ends."""
