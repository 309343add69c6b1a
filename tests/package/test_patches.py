"""A patch is undone exactly, whatever kind of attribute it replaced."""

import pytest

from precision_plugin import SettingsError
from precision_plugin.base.patches import Patches


class Thing:
    inherited = 1

    def __init__(self):
        self.own = self._hidden = 1

    @property
    def computed(self):
        return self._hidden

    @computed.setter
    def computed(self, value):
        self._hidden = value

    def method(self):
        return 1


@pytest.mark.parametrize("name", ["inherited", "own", "computed", "absent"])
def test_an_attribute_is_put_back(name):
    thing = Thing()
    with Patches() as patches:
        patches.set(thing, name, 2)
        assert getattr(thing, name) == 2
    assert vars(thing) == vars(Thing())


def test_a_wrapper_under_another_librarys_goes_inert():
    thing, ours, theirs = Thing(), Patches(), Patches()
    ours.wrap(thing, "method", lambda original: original() + 10)
    theirs.wrap(thing, "method", lambda original: original() + 100)
    assert thing.method() == 111
    ours.close()
    assert thing.method() == 101


def test_a_method_that_is_gone_is_named():
    with pytest.raises(SettingsError, match="This Thing has no _step"):
        Patches().wrap(Thing(), "_step", print)
