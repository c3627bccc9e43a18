"""Serves `triton` and its submodules to the import system, as the tables in `_modules` lay them out."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from terrazzo.compat._modules import ALIASES, FACADES

#: Holds the package `triton` and its metadata. Any process with this folder on its path has the alias.
SITE = os.path.join(os.path.dirname(os.path.realpath(__file__)), "site")


def register() -> None:
    if _Importer not in sys.meta_path:
        sys.meta_path.insert(0, _Importer)


def adopt(name: str) -> None:
    """Called by the package `triton` as it is imported."""
    from terrazzo.compat import _stand_ins

    register()
    _stand_ins.offer()
    _furnish(sys.modules[name])


class _Importer:
    """The finder, and the loader, of everything below `triton`."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "triton":
            return PathFinder.find_spec(name, [SITE])
        if name in FACADES or (name.startswith("triton.") and _aliased_module(name)):
            return ModuleSpec(name, cls, is_package=bool(_submodules(name)))  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if ours := _aliased_module(module.__name__):
            sys.modules[module.__name__] = ours  # an import gives what it then finds there
        else:
            _furnish(module)


def _aliased_module(name: str) -> ModuleType | None:
    for theirs, ours in ALIASES.items():
        if name == theirs or name.startswith(f"{theirs}."):
            ours += name.removeprefix(theirs)
            try:
                return import_module(ours)
            except ModuleNotFoundError as error:
                if error.name != ours:
                    raise
    return None


def _submodules(package: str) -> set[str]:
    paths = (name.rpartition(".") for name in (*FACADES, *ALIASES))
    return {child for parent, _, child in paths if parent == package}


def _furnish(module: ModuleType) -> None:
    """Give a facade its names. Each is fetched on first use, so that importing one stays cheap."""
    submodules = _submodules(module.__name__)
    origins = {
        entry.partition("=")[0]: (ours, entry.rpartition("=")[2])
        for ours, entries in FACADES[module.__name__].items()
        for entry in entries.split()
    }

    def fetch(name: str) -> Any:
        if name in origins:
            ours, our_name = origins[name]
            value = (
                getattr(import_module(ours), our_name)
                if isinstance(ours, str)
                else ours.fetch(module.__name__, name)
            )
        elif name in submodules:
            value = import_module(f"{module.__name__}.{name}")
        else:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name)
        setattr(module, name, value)
        return value

    public = sorted(name for name in {*origins, *submodules} if not name.startswith("_"))
    vars(module).update(__getattr__=fetch, __all__=public, __dir__=lambda: {*vars(module), *origins, *public})
    # `triton.runtime.driver` is both an object and a module. The first import of a module binds its name in
    # the package, so get that over with.
    for name in submodules & origins.keys():
        import_module(f"{module.__name__}.{name}")
        vars(module).pop(name, None)
