"""`tl.extra`: `libdevice`, `cuda`, and the modules of builtins that plugins add."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

import terrazzo

__all__ = ["libdevice"]

_Source = Callable[[], Mapping[str, str]]
_sources: list[tuple[bool, _Source]] = [
    (False, terrazzo._plugin_extras),
    (True, lambda: {"cuda": "terrazzo.ptx.cuda"}),
]


def add_source(source: _Source, *, fallback: bool = False) -> None:
    """Offer modules here, by name and import path. `source` is called only when a name is looked for.

    The earliest source of a name wins, and any source wins over a `fallback`.
    """
    _sources.append((fallback, source))
    _sources.sort(key=lambda entry: entry[0])


def _import_path(name: str) -> str | None:
    if name == "libdevice" or name.startswith("_"):
        return None
    return next((path for _, source in _sources if (path := source().get(name))), None)


def __getattr__(name: str) -> ModuleType:
    if name != "libdevice" and _import_path(name) is None:
        raise AttributeError(f"tl.extra has no {name!r}; a plugin for the hardware may supply it", name=name)
    return importlib.import_module(f"{__name__}.{name}")


class _AliasImporter:
    """Lets `import` reach a plugin's module, and those below it, by its name here."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        first, dot, rest = name.removeprefix(f"{__name__}.").partition(".")
        root = _import_path(first)
        actual = root and root + dot + rest
        if actual and (actual in sys.modules or importlib.util.find_spec(actual)):
            return ModuleSpec(name, cls, loader_state=actual)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


sys.meta_path.insert(0, _AliasImporter)
