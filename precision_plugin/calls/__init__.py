"""Take a module's call (`gate.py`), and check it (`checker.py`), for training and for serving."""
