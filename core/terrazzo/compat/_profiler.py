"""The calls to Triton's profiler that programs leave in their code. As there, none acts without a session."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any


class scope(contextlib.ContextDecorator):
    def __init__(self, name: str, metrics: Mapping[str, Any] | None = None) -> None:
        self.name, self.metrics = name, metrics

    def __enter__(self) -> scope:
        return self

    def __exit__(self, *error: object) -> None:
        return None


def without_session(*args: Any, **kwargs: Any) -> None:
    """`start` is refused, so there is never a session to mark, pause or end."""
