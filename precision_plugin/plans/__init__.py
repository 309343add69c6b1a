"""The plan as a file: the promotions of one run, for another to start with."""
