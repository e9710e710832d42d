"""Apply moepatch once this process has imported transformers or moepatch. Until then it has cost next to nothing.

wrapt's post-import hooks would do, but wrapt is slow to import, and another environment may not have it.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

_TRIGGERS = ("transformers", "moepatch")
"""With moepatch, a program's own `apply()` or `revert()` comes after this one, and so has the last word."""
_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _Finder:
    def __init__(self) -> None:
        self.done = False
        self._finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _TRIGGERS or self.done or self._finding:
            return None
        import importlib.util

        self._finding = True  # under the import lock
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)  # type: ignore[union-attr]
        _start()


def _start() -> None:
    if _finder.done:
        return
    _finder.done = True
    reports = ModuleType("_moepatch_reports")  # its folder has left sys.path
    SourceFileLoader(reports.__name__, os.path.join(_FOLDER, f"{reports.__name__}.py")).exec_module(reports)
    settings = reports.inherited()
    if settings is None:  # a launcher has passed on PYTHONPATH alone
        return
    try:
        from moepatch.cli.run import worker
    except ImportError as error:
        reports.append(settings["reports"], "unpatched", "", f"{sys.executable} lacks this moepatch ({error})")
        return
    try:
        worker.start()
    except BaseException:
        _finder.done = False  # a program that tries the import again must not go on unpatched
        raise


# It stays on the list for good: taking it off could make an import in another thread skip a finder.
_finder = _Finder()
sys.meta_path.insert(0, _finder)
if not sys.modules.keys().isdisjoint(_TRIGGERS):  # by a .pth file
    _start()
