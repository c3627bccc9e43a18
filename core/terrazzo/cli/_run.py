"""Run a Python program, with `import triton` giving terrazzo.

The program is given as to `python`. Its child processes get the alias too, and the exit status is its own.

examples:
  terrazzo run train.py --epochs 3
  terrazzo run -m pytest tests/
  terrazzo run --profile train.py
  terrazzo run --cuda-as-cpu train.py
  terrazzo run --compile-for sm90,gfx942 -m pytest tests/
  terrazzo run --cuda-as-cpu --compile-for sm90,sm120,gfx942 --per-chip --save-cache warm train.py
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
from pathlib import Path

from terrazzo import compat
from terrazzo.host.systems import system

DEFAULT_TRACE = "terrazzo-trace.json"
_TAKE_A_VALUE = "--trace", "--compile-for", "--report", "--save-cache", "--save-bundle"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGS ...]"
    parser.add_argument(
        "--cuda-as-cpu", action="store_true", help="run on the CPU what the program asks of torch's CUDA"
    )
    parser.add_argument(
        "--profile", action="store_true", help="print each kernel's times, and write a trace for Perfetto"
    )
    parser.add_argument(
        "--trace", metavar="FILE", help=f"profile, with the trace in FILE, not {DEFAULT_TRACE}"
    )
    fit = parser.add_argument_group("does it fit?")
    fit.add_argument(
        "--compile-for",
        metavar="ARCH,...",
        action="append",
        help="also compile each launch for these chips, with all its configs; print their registers, spills, "
        "shared memory and occupancy, and fail if a launch has no config that fits",
    )
    fit.add_argument(
        "--per-chip", action="store_true", help="run the program once for each chip, if it chooses by its GPU"
    )
    fit.add_argument("--report", metavar="FILE", type=Path, help="write all the figures as JSON")
    fit.add_argument("--save-cache", metavar="FOLDER", type=Path, help="save the kernels as a warm cache")
    fit.add_argument("--save-bundle", metavar="FILE", type=Path, help="save the kernels as a bundle")


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our part of a command line, and the program's, which argparse must not see."""
    for index, word in enumerate(words[1:], start=1):
        if word == "--":
            return words[:index], words[index + 1 :]
        if not (word.startswith("--") or word == "-h" or words[index - 1] in _TAKE_A_VALUE):
            return words[:index], words[index:]
    return words, []


def execute(arguments: argparse.Namespace) -> int:
    _check(arguments)
    compat.install()
    if arguments.cuda_as_cpu:
        _redirect_cuda()
    # A new interpreter, so that the program starts exactly as under `python`, with nothing imported.
    command = [sys.executable, *arguments.program]
    is_profiled = arguments.profile or arguments.trace
    if not (is_profiled or arguments.compile_for):
        return system.become(command)
    from terrazzo.cli._profile import run_profiled
    from terrazzo.cli._program import run_and_wait
    from terrazzo.cli._survey import run_surveyed

    run = functools.partial(run_and_wait, command)
    if is_profiled:
        run = functools.partial(run_profiled, command, arguments.trace or DEFAULT_TRACE)
    return run_surveyed(run, arguments) if arguments.compile_for else run()


def _check(arguments: argparse.Namespace) -> None:
    if not arguments.program:
        raise argparse.ArgumentTypeError("name a script, or a module after -m")
    for name in ("per_chip", "report", "save_cache", "save_bundle"):
        if getattr(arguments, name) and not arguments.compile_for:
            raise argparse.ArgumentTypeError(f"--{name.replace('_', '-')} needs --compile-for")
    if arguments.per_chip and (arguments.profile or arguments.trace):
        raise argparse.ArgumentTypeError("a profile is of one run, and --per-chip makes several")


def _redirect_cuda() -> None:
    from _terrazzo_watch import CUDA_AS_CPU

    if not os.environ.get(CUDA_AS_CPU):
        print('terrazzo: "cuda" is redirected to the CPU (--cuda-as-cpu)', file=sys.stderr, flush=True)
    os.environ[CUDA_AS_CPU] = "1"
