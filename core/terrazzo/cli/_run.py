"""Run a Python program, with `import triton` giving terrazzo.

The program is given as to `python`. Its child processes get the alias too, and the exit status is its own.

examples:
  terrazzo run train.py --epochs 3
  terrazzo run -m pytest tests/
  terrazzo run --profile train.py
  terrazzo run --cuda-as-cpu train.py
"""

from __future__ import annotations

import argparse
import os
import sys

from terrazzo import compat
from terrazzo.host.systems import system

DEFAULT_TRACE = "terrazzo-trace.json"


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


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our part of a command line, and the program's, which argparse must not see."""
    for index, word in enumerate(words[1:], start=1):
        if word == "--":
            return words[:index], words[index + 1 :]
        if not (word.startswith("--") or word == "-h" or words[index - 1] == "--trace"):
            return words[:index], words[index:]
    return words, []


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.program:
        raise argparse.ArgumentTypeError("name a script, or a module after -m")
    compat.install()
    if arguments.cuda_as_cpu:
        _redirect_cuda()
    # A new interpreter, so that the program starts exactly as under `python`, with nothing imported.
    command = [sys.executable, *arguments.program]
    if arguments.profile or arguments.trace:
        from terrazzo.cli._profile import run_profiled

        return run_profiled(command, arguments.trace or DEFAULT_TRACE)
    return system.become(command)


def _redirect_cuda() -> None:
    from _terrazzo_watch import CUDA_AS_CPU

    if not os.environ.get(CUDA_AS_CPU):
        print('terrazzo: "cuda" is redirected to the CPU (--cuda-as-cpu)', file=sys.stderr, flush=True)
    os.environ[CUDA_AS_CPU] = "1"
