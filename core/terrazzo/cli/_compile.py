"""Compile a kernel for any installed targets, with no device: to a stage, to a bundle, or for C.

The signature has one entry for each parameter, with commas between: a type such as *fp32 or i32, with :16
if the value is a multiple of 16, or a constant such as 128, True, None, 'relu' or tl.float16. After the
positional entries, others may be given as NAME=ENTRY. Parameters with defaults may be left out.

Each signature is compiled for each architecture, and a table of their resources goes to standard error.
What --emit takes:
  a stage   ttir, llir, then asm and obj, ptx and cubin, amdgcn and hsaco, or any other of the pipeline's
  bundle    one file with all of them, for terrazzo.aot.load (the default for -o FILE.tzb)
  header    NAME.h and NAME.o, with the function NAME_launch (the default for -o NAME.h)
  summary   only the table (the default for several kernels; for one, it is ttir)
If there is more than one file to write, -o names their folder.

examples:
  terrazzo compile add.py:add --signature '*fp32:16, *fp32:16, i32, BLOCK=1024' --emit asm
  terrazzo compile add.py:add -s '*fp32, *fp32, i32, 1024' --arch x86-64-v3 --arch x86-64-v4 -o add.tzb
  terrazzo compile add.py:add -s '*fp32, *fp32, i32, 1024' -o add.h
  terrazzo compile add.ttir --arch x86-64-v3 --emit obj -o add.o
"""

from __future__ import annotations

import argparse
import ast
import sys
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import terrazzo
from terrazzo.cli._source import load_kernel, specialize
from terrazzo.errors import TerrazzoError

if TYPE_CHECKING:
    from terrazzo.cli._outputs import Build
    from terrazzo.plugin import Target


def configure(parser: argparse.ArgumentParser) -> None:
    def repeatable(*flags: str, metavar: str, help: str) -> None:
        parser.add_argument(*flags, metavar=metavar, action="append", default=[], help=f"{help}; repeatable")

    parser.add_argument("source", metavar="FILE:KERNEL", help="a kernel in a Python file, or a .ttir file")
    repeatable("-s", "--signature", metavar="TEXT", help="the parameters' types and constants")
    repeatable("--arch", metavar="NAME", help="one from `terrazzo targets` (default: this machine's)")
    repeatable("--emit", metavar="WHAT", help="a stage, bundle, header or summary")
    repeatable("--option", metavar="NAME=VALUE", help="a compile option, such as num_warps=8")
    parser.add_argument(
        "-o", "--output", metavar="PATH", type=Path, help="write here, not to standard output"
    )
    parser.add_argument("--append", action="store_true", help="keep the kernels that the bundle has")
    parser.add_argument(
        "--replace", action="store_true", help="keep those that the new ones do not supersede"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print no table of resources")


def execute(arguments: argparse.Namespace) -> int:
    from terrazzo.cli import _outputs
    from terrazzo.plugin.registry import registry
    from terrazzo.runtime.driver import current_target

    targets = list(dict.fromkeys(map(registry().parse_architecture, arguments.arch))) or [current_target()]
    signatures = list(dict.fromkeys(arguments.signature)) or [""]
    kinds = list(dict.fromkeys(arguments.emit)) or [
        _default(arguments.output, len(targets) * len(signatures))
    ]
    if (arguments.append or arguments.replace) and "bundle" not in kinds:
        raise ArgumentTypeError(f"--{'append' if arguments.append else 'replace'} is for bundles")
    if not arguments.output and {"bundle", "header"} & set(kinds):
        raise ArgumentTypeError("name the file to write with -o")
    builds = _build(arguments.source, signatures, targets, _options(arguments.option, targets))
    _outputs.write(builds, kinds, arguments.output, arguments.append, arguments.replace)
    if not arguments.quiet and "summary" not in kinds:
        print(_outputs.summary(builds), file=sys.stderr)
    return 0


def _default(output: Path | None, kernels: int) -> str:
    if output and output.suffix in (".tzb", ".h"):
        return "bundle" if output.suffix == ".tzb" else "header"
    if output and kernels > 1:
        raise ArgumentTypeError("say what to write, as with --emit bundle")
    return "summary" if kernels > 1 else "ttir"


def _options(texts: Sequence[str], targets: Sequence[Target]) -> dict[str, Any]:
    """An option must be known to one of the targets. The others pass over it."""
    from terrazzo.runtime.compile.compiler import RUNTIME_OPTIONS
    from terrazzo.runtime.driver import make_backend

    known, options = set(RUNTIME_OPTIONS), {}
    for backend in map(make_backend, targets):
        known |= vars(backend.parse_options({})).keys() | backend.ignored_options
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or name not in known:
            raise ArgumentTypeError(
                f"--option {text}: expected NAME=VALUE, with one of {', '.join(sorted(known))}"
            )
        try:
            options[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            options[name] = value
    if "arch" in options and len(targets) > 1:
        raise ArgumentTypeError("--option arch would override every --arch; leave it out")
    return options


def _build(
    source: str, signatures: Sequence[str], targets: Sequence[Target], options: dict[str, Any]
) -> list[Build]:
    from terrazzo.aot._binaries import architecture_name
    from terrazzo.cli._outputs import Build
    from terrazzo.runtime.compile.specialization import implied_options

    jobs: list[tuple[Any, dict[str, Any]]] = [(source, options)]
    if not source.endswith(".ttir"):
        kernel = load_kernel(source)
        sources = [specialize(kernel, text) for text in signatures]
        jobs = [(src, implied_options(kernel, src.constants) | options) for src in sources]
    builds = []
    for number, (src, settings) in enumerate(jobs, start=1):
        for target in targets:
            labels = [str(number)] * (len(jobs) > 1) + [architecture_name(target)] * (len(targets) > 1)
            try:
                builds.append(Build(terrazzo.compile(src, target, settings), settings, labels))
            except TerrazzoError as error:
                if not labels:
                    raise
                raise TerrazzoError(f"signature {number} for {architecture_name(target)}: {error}") from None
    return builds
