"""Noticing, at every launch, that an environment variable has changed."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

#: The dict behind `os.environ`, whose own `get` encodes the name, and raises twice if it is unset.
ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]

#: Gives the last key of `ENVIRONMENT`. While that is the same object no variable has been added, so one test
#: stands for all those that are unset. It runs no bytecode, and so no other thread gets in between its steps.
newest_variable = map(next, map(reversed, itertools.repeat(ENVIRONMENT)), itertools.repeat(None)).__next__


def variables_set(names: Iterable[str]) -> dict[Any, Any]:
    """The entries of `ENVIRONMENT` for those of these variables that are set."""
    keys = map(os.environ.encodekey, names)
    return {key: value for key in keys if (value := ENVIRONMENT.get(key)) is not None}
