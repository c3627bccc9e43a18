"""Compile one kernel for any installed target, with no device, and write a stage of the result.

The signature has one entry for each parameter, with commas between: a type such as *fp32 or i32, with :16
if the value is a multiple of 16, or a constant such as 128, True, None, 'relu' or tl.float16. After the
positional entries, others may be given as NAME=ENTRY. Parameters with defaults may be left out.

examples:
  terrazzo compile add.py:add_kernel --signature '*fp32:16, *fp32:16, i32, BLOCK=1024' --emit asm
  terrazzo compile add.ttir --arch x86-64-v3 --emit obj -o add.o
"""

from __future__ import annotations

import argparse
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


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="FILE:KERNEL", help="a kernel in a Python file, or a .ttir file")
    parser.add_argument("-s", "--signature", default="", help="the parameters' types and constants")
    parser.add_argument("--arch", help="an architecture from `terrazzo targets` (default: this machine's)")
    parser.add_argument(
        "--emit",
        metavar="STAGE",
        default="ttir",
        help="a key of `kernel.asm`: ttir (default), llir, asm, obj, ...",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="write here, not to standard output"
    )
    parser.add_argument(
        "--option",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="a compile option, such as debug=True",
    )


def execute(arguments: argparse.Namespace) -> int:
    from terrazzo.plugin.registry import registry
    from terrazzo.runtime.compiler import RUNTIME_OPTIONS
    from terrazzo.runtime.driver import current_target, make_backend

    target = registry().parse_architecture(arguments.arch) if arguments.arch else current_target()
    backend = make_backend(target)
    known = vars(backend.parse_options({})).keys() | backend.ignored_options | RUNTIME_OPTIONS
    options = dict(_option(text, known) for text in arguments.option)
    source = arguments.source
    if not source.endswith(".ttir"):
        kernel = _load_kernel(source)
        source = _specialize(kernel, arguments.signature)
        options = {"debug": kernel.debug} | options
    try:
        output = terrazzo.compile(source, target, options).asm[arguments.emit]
    except KeyError as error:
        raise ArgumentTypeError(f"--emit: {error.args[0]}") from None
    data = output if isinstance(output, bytes) else f"{output.rstrip()}\n".encode()
    if arguments.output:
        arguments.output.write_bytes(data)
    elif isinstance(output, bytes) and sys.stdout.isatty():
        raise ArgumentTypeError(f"{arguments.emit} is binary; name a file with -o")
    else:
        sys.stdout.buffer.write(data)
    return 0


def _option(text: str, known: set[str]) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or name not in known:
        raise ArgumentTypeError(
            f"--option {text}: expected NAME=VALUE, with one of {', '.join(sorted(known))}"
        )
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _load_kernel(source: str) -> Any:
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


def _specialize(kernel: Any, text: str) -> terrazzo.ASTSource:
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
