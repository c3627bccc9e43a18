"""The types that a knob can have. Those named `opt` are None until they are set."""

from __future__ import annotations

import importlib
import math
import operator
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from terrazzo.knobs.base import base_knobs, env_base

T = TypeVar("T")

#: In seconds: 23 days. The system counts a wait in milliseconds, in 32 bits.
_LONGEST_WAIT = 2e6

_TRUTH = dict.fromkeys(["1", "true", "yes", "y", "on"], True) | dict.fromkeys(
    ["0", "false", "no", "n", "off"], False
)


class _Text(env_base[T]):
    def __init__(
        self, key: str, default: Any = None, *, choices: tuple[str, ...] = (), **traits: Any
    ) -> None:
        super().__init__(key, default, **traits)
        self.choices = choices
        if choices:
            self.accepts = f"one of {', '.join(choices)}"

    def convert(self, value: Any) -> Any:
        text = str(value) if isinstance(value, int) else os.fsdecode(value)
        if self.choices and text not in self.choices:
            raise ValueError
        return text


class env_str(_Text[str]):
    pass


class env_opt_str(_Text[str | None]):
    pass


class env_derived_str(_Text[str]):
    """Text whose default follows from the group's other knobs."""

    def __init__(self, key: str, derive: Callable[[Any], str], shown: str, **traits: Any) -> None:
        super().__init__(key, shown, **traits)
        self._derive = derive

    def default_in(self, group: base_knobs) -> str:
        return self._derive(group)


class _Flag(env_base[T]):
    accepts = "1, true, yes or on; or 0, false, no or off"

    def convert(self, value: Any) -> Any:
        return _TRUTH[value.strip().lower()] if isinstance(value, str) else bool(value)


class env_bool(_Flag[bool]):
    def __init__(self, key: str, default: bool = False, **traits: Any) -> None:
        super().__init__(key, default, **traits)


class env_opt_bool(_Flag[bool | None]):
    pass


class _Integer(env_base[T]):
    accepts = "an integer"

    def __init__(
        self, key: str, default: int | None = None, *, within: range | None = None, **traits: Any
    ) -> None:
        super().__init__(key, default, **traits)
        self.within = within
        if within:
            self.accepts = f"an integer from {within[0]} to {within[-1]}"

    def convert(self, value: Any) -> Any:
        number = int(value) if isinstance(value, str) else operator.index(value)
        if self.within and number not in self.within:
            raise ValueError
        return number


class env_int(_Integer[int]):
    def __init__(self, key: str, default: int = 0, **traits: Any) -> None:
        super().__init__(key, default, **traits)


class env_opt_int(_Integer[int | None]):
    pass


class _Seconds(env_base[T]):
    accepts = "a number of seconds"

    def convert(self, value: Any) -> Any:
        seconds = float(value)
        if not 0 <= seconds < math.inf:
            raise ValueError
        return min(seconds, _LONGEST_WAIT)


class env_seconds(_Seconds[float]):
    pass


class env_opt_seconds(_Seconds[float | None]):
    pass


class env_size(env_base[int]):
    accepts = "a number of bytes, such as 500000, 64K, 200M or 2G"

    def convert(self, value: Any) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", str(value).strip().upper())
        if match is None:
            raise ValueError
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


class env_class(env_base[Any]):
    accepts = "a class, written module:Name"

    def __init__(self, key: str, type: str = "", **traits: Any) -> None:
        super().__init__(key, **traits)
        if type:
            self.accepts = f"a {type} class, written module:Name"

    def convert(self, value: Any) -> Any:
        if isinstance(value, str):
            module, name = value.split(":")
            value = operator.attrgetter(name)(importlib.import_module(module))
        if not isinstance(value, type):
            raise TypeError
        return value

    def to_text(self, value: Any) -> str | None:
        importable = value is not None and value.__module__ != "__main__" and "<" not in value.__qualname__
        return f"{value.__module__}:{value.__qualname__}" if importable else None
