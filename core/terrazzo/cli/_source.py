"""From `FILE:KERNEL` and the text of a signature to what `terrazzo.compile` takes."""

from __future__ import annotations

import ast
import contextlib
import re
import runpy
import sys
import traceback
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

import terrazzo
from terrazzo.errors import TerrazzoError


def load_kernel(source: str) -> Any:
    file, _, name = source.rpartition(":")
    if not file:
        raise ArgumentTypeError(f"expected FILE:KERNEL, such as add.py:add_kernel, not {source!r}")
    if not Path(file).is_file():
        raise TerrazzoError(f"there is no file {file}")
    terrazzo.compat.install()
    sys.path.insert(0, str(Path(file).resolve().parent))
    kernels = {label: kernel for label, value in _run_file(file).items() if (kernel := _unwrap(value))}
    if name not in kernels:
        raise TerrazzoError(f"{file} has no kernel {name!r}; it has {', '.join(kernels) or 'none'}")
    return kernels[name]


def _run_file(file: str) -> dict[str, Any]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is for the stage alone
            return runpy.run_path(file, run_name=Path(file).stem)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        raise TerrazzoError(f"running {file} failed:\n{''.join(lines).rstrip()}") from None


def _unwrap(value: Any) -> Any:
    while isinstance(value, terrazzo.KernelInterface) and not isinstance(value, terrazzo.JITFunction):
        value = getattr(value, "fn", None)
    return value if isinstance(value, terrazzo.JITFunction) else None


def specialize(kernel: Any, text: str) -> terrazzo.ASTSource:
    from terrazzo.runtime.sources import DIVISIBILITY

    signature, constants, attrs = {}, {}, {}
    for param, entry in _match_entries(kernel, text):
        typed = re.fullmatch(r"(\*k?\w+|(?:[iu]|fp|bf)\d\w*|tensordesc<.*>)(?::([1-9]\d*))?", entry)
        if typed is None or param.is_constexpr:
            signature[param.name], constants[param.name] = "constexpr", _constant(param.name, entry)
        else:
            signature[param.name] = typed[1]
            attrs[param.name] = [[DIVISIBILITY, int(typed[2])]] if typed[2] else []
    return terrazzo.ASTSource(kernel, signature, constants, attrs)


def _match_entries(kernel: Any, text: str) -> list[tuple[Any, str]]:
    """Each parameter that the signature mentions, with its entry."""
    positional, named = [], {}
    for entry in re.findall(r"""(?:'[^']*'|"[^"]*"|\[[^]]*]|\([^)]*\)|[^,])+""", text.strip()):
        if keyword := re.fullmatch(r"\s*(\w+)\s*=(.*)", entry):
            named[keyword[1]] = keyword[2].strip()
        else:
            positional.append(entry.strip())
    try:
        entries = kernel.signature.bind(*positional, **named).arguments
    except TypeError as error:
        parameters = ", ".join(kernel.arg_names)
        raise ArgumentTypeError(
            f"--signature does not fit {kernel.__name__}({parameters}): {error}"
        ) from None
    return [(param, entries[param.name]) for param in kernel.params if param.name in entries]


def _constant(name: str, entry: str) -> Any:
    tl = terrazzo.language
    if isinstance(dtype := getattr(tl, entry.removeprefix("tl."), None), tl.dtype):
        return dtype
    try:
        return ast.literal_eval(entry)
    except (ValueError, SyntaxError):
        raise ArgumentTypeError(
            f"--signature: {entry!r} is not a type or a constant that fits {name}"
        ) from None
