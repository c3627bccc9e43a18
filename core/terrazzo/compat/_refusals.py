"""Names that exist so that code which mentions them can be imported, and that raise when they are used."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

from terrazzo.errors import TerrazzoError


class UnsupportedError(TerrazzoError, NotImplementedError):
    """A program has used a part of Triton that terrazzo does not have."""


class Refused(NamedTuple):
    """In the table of a facade, stands where a module of ours would."""

    reason: str

    def error(self, name: str) -> UnsupportedError:
        return UnsupportedError(f"{name} cannot be used: {self.reason}")

    def stand_in(self, module: str, name: str) -> type:
        """A class, even for a function, so that annotations, `isinstance` and subclasses can name it."""

        def refuse(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
            raise self.error(f"{module}.{name}")

        return type(name, (), {"__new__": refuse, "__module__": module, "__doc__": self.reason})
