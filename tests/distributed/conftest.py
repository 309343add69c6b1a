import pytest

from tests.distributed.pair import Pair


@pytest.fixture(scope="package")
def pair():
    started = Pair()
    yield started
    started.stop()
