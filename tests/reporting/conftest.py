import gc

import pytest


@pytest.fixture(autouse=True)
def _no_earlier_guards():
    """An unclosed guard sums up when it is collected, which must not be in another's test."""
    gc.collect()
