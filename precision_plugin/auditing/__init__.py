"""Find faults that stay finite, by computing an fp32 shadow of one real pass."""
