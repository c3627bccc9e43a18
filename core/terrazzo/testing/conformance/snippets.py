"""Kernels and device functions made from a few lines of code."""

from __future__ import annotations

import itertools
import linecache
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import terrazzo.language as tl
from terrazzo.runtime.jit import JITFunction, jit

_serial = itertools.count()


def lines_of(code: str) -> list[str]:
    return textwrap.dedent(code).strip().splitlines()


def define(parameters: Iterable[str], code: str, names: Mapping[str, Any] | None = None) -> JITFunction:
    """A function named `kernel`, whose globals are `tl` and `names`."""
    text = f"def kernel({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines_of(code))
    file = f"<kernel {next(_serial)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"tl": tl, "__name__": "generated", **(names or {})}
    exec(compile(text, file, "exec"), namespace)
    return jit(namespace["kernel"])
