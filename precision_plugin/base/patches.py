"""The one way to change something that is not ours, and to change it back."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self

from precision_plugin.errors import SettingsError

Installer = Callable[["Patches"], None]

_shared: dict[Installer, "Patches"] = {}
_users: Counter[Installer] = Counter()


class Patches:
    """A list of changes, which `close` undoes, the newest first. It can then be used again."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._installers: set[Installer] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._undo.close()

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def on_close(self, undo: Callable[..., object], *args: Any) -> None:
        self._undo.callback(undo, *args)

    def child(self) -> "Patches":
        """Return a list that closes with this one, and may also be closed by itself."""
        child = Patches()
        self.on_close(child.close)
        return child

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of an object or a class."""
        self.on_close(_undo_of(owner, name))
        setattr(owner, name, value)

    def wrap(
        self,
        owner: Any,
        name: str,
        wrapper: Callable[..., Any],
        dress: Callable[[Any, Callable[..., Any]], Any] | None = None,
    ) -> None:
        """Send `owner.name(...)` to `wrapper(original, ...)`.

        `dress(owner, function)` makes what is set, where a plain function will not do.

        If another library wraps it in turn, closing leaves theirs in place and ours inert.
        """
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise SettingsError(f"This {label} has no {name}. Upgrade precision-plugin.")
        original, put_back, active = getattr(owner, name), _undo_of(owner, name), True

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

        value = patched if dress is None else dress(owner, patched)

        def undo() -> None:
            nonlocal active
            active = False
            if vars(owner).get(name) is value:
                put_back()

        setattr(owner, name, value)
        self.on_close(undo)

    def share(self, install: Installer) -> None:
        """Keep a patch of the whole process in place, until every list that needs it has closed."""
        if install in self._installers:
            return
        if install not in _shared:
            install(patches := Patches())
            _shared[install] = patches
        self._installers.add(install)
        _users[install] += 1
        self.on_close(self._release, install)

    def _release(self, install: Installer) -> None:
        self._installers.remove(install)
        _users[install] -= 1
        if not _users[install]:
            _shared.pop(install).close()


NO_CONTEXT: AbstractContextManager[None] = nullcontext()
"""For a block in which nothing is to be changed."""

PERMANENT = Patches()
"""Patches that last as long as the process. docs/architecture.md lists them."""


def _undo_of(owner: Any, name: str) -> Callable[[], None]:
    """Return what puts an attribute back as it is now: the owner's own, a property, or absent."""
    if name in vars(owner):
        return functools.partial(setattr, owner, name, vars(owner)[name])
    if inspect.isdatadescriptor(inspect.getattr_static(type(owner), name, None)):
        return functools.partial(setattr, owner, name, getattr(owner, name))
    return lambda: delattr(owner, name) if name in vars(owner) else None
