"""The cases by name, and what a module of cases declares them with."""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from terrazzo.errors import CompilationError, MissingCapability

F = TypeVar("F", bound=Callable[..., None])

#: The modules of `cases`, in the order in which a new back end gets them to pass.
FEATURES = (
    *("launch", "arithmetic", "conversions", "shapes", "memory", "control_flow", "compile_time", "math"),
    *("reductions", "sorting", "dot", "atomics", "descriptors", "random", "debugging", "kernels"),
)


class Unsupported(Exception):
    """The case needs something that the target's `Capabilities` say it lacks."""


@dataclass(frozen=True)
class Case:
    """`name` is like `shapes.gather[-1]`."""

    name: str
    function: Callable[..., None]
    arguments: dict[str, Any]

    @property
    def feature(self) -> str:
        return self.name.partition(".")[0]

    @property
    def fails_an_assertion(self) -> bool:
        return hasattr(self.function, "fails_an_assertion")

    def run(self, subject: object) -> None:
        given = self.arguments | {"rng": np.random.default_rng(0)}
        names = inspect.signature(self.function).parameters
        try:
            self.function(*(given[name] if name in given else getattr(subject, name) for name in names))
        except CompilationError as error:
            if isinstance(reason := error.__cause__ or error.__context__, MissingCapability):
                raise Unsupported(str(reason)) from None
            raise


def parametrize(names: str | Sequence[str], values: Iterable[Any]) -> Callable[[F], F]:
    """As pytest's mark: a case for each value, and for each combination if there are several of these."""
    if isinstance(names, str):
        names, values = [names], [[value] for value in values]
    rows = [dict(zip(names, row, strict=True)) for row in values]

    def record(function: F) -> F:
        vars(function).setdefault("axes", []).insert(0, rows)
        return function

    return record


def fails_an_assertion(function: F) -> F:
    """Marks a case whose last launch does, after which a real device runs nothing more in that process."""
    vars(function)["fails_an_assertion"] = True
    return function


@functools.cache
def cases() -> dict[str, Case]:
    return {case.name: case for feature in FEATURES for case in _cases_of(feature)}


def _cases_of(feature: str) -> Iterator[Case]:
    for name, function in vars(importlib.import_module(f"{__package__}.cases.{feature}")).items():
        if not name.startswith("test_"):
            continue
        axes = [zip(_labels(rows), rows, strict=True) for rows in getattr(function, "axes", ())]
        for choice in itertools.product(*axes):
            suffix = f"[{'-'.join(label for label, _ in choice)}]" if choice else ""
            arguments = {key: value for _, row in choice for key, value in row.items()}
            yield Case(f"{feature}.{name.removeprefix('test_')}{suffix}", function, arguments)


def _labels(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The values that read as one word, or else the rows' numbers."""
    words = [[str(getattr(value, "__name__", value)) for value in row.values()] for row in rows]
    labels = ["-".join(w.replace(" ", "_") for w in row if re.fullmatch(r"[\w .-]+", w)) for row in words]
    return labels if all(labels) and len(set(labels)) == len(rows) else [str(k) for k in range(len(rows))]
