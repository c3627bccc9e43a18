"""Where a facade's names come from, other than a module of the core."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from terrazzo.errors import TerrazzoError


class UnsupportedError(TerrazzoError, NotImplementedError):
    """A program has used a part of Triton that terrazzo does not have."""


class Refused(NamedTuple):
    """Names that exist so that code which mentions them can be imported, and that raise when used."""

    reason: str

    def error(self, name: str) -> UnsupportedError:
        return UnsupportedError(f"{name} cannot be used: {self.reason}")

    def fetch(self, module: str, name: str) -> Any:
        """A class, even for a function, so that annotations, `isinstance` and subclasses can name it."""

        class Refusing(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
                raise self.error(f"{module}.{name}")

            def __getattr__(cls, member: str) -> NoReturn:
                raise AttributeError(str(self.error(f"{module}.{name}.{member}")))

        return Refusing(name, (), {"__module__": module, "__doc__": self.reason})


class FromPlugin(NamedTuple):
    """Names in a family's `compat_module`. Triton always has them, so without the plugin they are refused."""

    family: str

    def fetch(self, module: str, name: str) -> Any:
        from terrazzo.plugin.registry import registry

        for family in registry().families:
            if family.name == self.family and family.compat_module:
                return getattr(import_module(family.compat_module), name)
        missing = registry().missing(f"it needs the {self.family} plugin", self.family)
        return Refused(str(missing)).fetch(module, name)


#: A module's names, as words, by where they come from. Text is a module of ours. `theirs=ours` renames.
Facade = dict[str | Refused | FromPlugin, str]
