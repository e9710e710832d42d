"""Hear of a module's import as soon as it has finished."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class ImportWatcher:
    """Arms one of wrapt's post-import hooks at the moment when a watched module is looked up.

    Arming late keeps wrapt's import, about 80 ms, out of an `apply()` at the top of a script. It also arms again
    after an import that failed, where a hook registered once would be spent.
    """

    def __init__(self, callback: Callable[[str], None]) -> None:
        self._callback = callback
        self._is_watched: Callable[[str], bool] | None = None
        self._armed: set[str] = set()

    def watch(self, is_watched: Callable[[str], bool] | None) -> None:
        """Say which names to watch from now on. With `None`, this finder leaves `sys.meta_path`."""
        self._is_watched = is_watched
        if is_watched and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not is_watched and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (self._is_watched and self._is_watched(name)) or name in self._armed or name in sys.modules:
            return None
        import wrapt

        self._armed.add(name)
        wrapt.register_post_import_hook(self._imported, name)
        return importlib.util.find_spec(name)  # from the top, for wrapt's finder may already have had its turn

    def _imported(self, module: ModuleType) -> None:
        self._armed.discard(module.__name__)
        if self._is_watched:  # wrapt's hooks cannot be removed
            self._callback(module.__name__)
