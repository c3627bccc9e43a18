"""Reading the environment, and noticing that it has changed, cheaply enough for every launch."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

_ENVIRON = os.environ
#: The dict behind `os.environ`, whose own `get` encodes the name, and raises twice if it is unset.
ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]

#: Gives the last key of `ENVIRONMENT`. While that is the same object no variable has been added, so one test
#: stands for all those that are unset. It runs no bytecode, and so no other thread gets in between its steps.
newest_variable = map(next, map(reversed, itertools.repeat(ENVIRONMENT)), itertools.repeat(None)).__next__


def are_unset(keys: Iterable[Any]) -> bool:
    """True only if `os.environ`, which a test may have replaced, lacks all these encoded names."""
    return os.environ is _ENVIRON and ENVIRONMENT.keys().isdisjoint(keys)


def encoded(names: Iterable[str]) -> list[Any]:
    """The keys that these variables have in `ENVIRONMENT`."""
    return [*map(_ENVIRON.encodekey, names)]
