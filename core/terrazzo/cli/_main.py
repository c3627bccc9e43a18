"""Parses the command line and runs one command.

A command is a module with `configure(parser)` and `execute(arguments)`; its docstring is its help.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

import terrazzo
from terrazzo.cli import _bundle, _cache, _compile, _conform, _knobs, _new_backend, _run, _targets
from terrazzo.errors import TerrazzoError

COMMANDS = {
    "run": _run,
    "targets": _targets,
    "compile": _compile,
    "bundle": _bundle,
    "cache": _cache,
    "knobs": _knobs,
    "conform": _conform,
    "new-backend": _new_backend,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 for success and 1 for failure. A wrong command line exits with 2."""
    parser = argparse.ArgumentParser(
        prog="terrazzo", description="A compiler for kernels in Triton's language."
    )
    parser.add_argument("--version", action="version", version=f"terrazzo {terrazzo.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary, _, details = (command.__doc__ or "").partition("\n\n")
        command.configure(
            commands.add_parser(
                name,
                help=summary,
                description=summary,
                epilog=details,
                formatter_class=argparse.RawDescriptionHelpFormatter,
                allow_abbrev=False,
            )
        )
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows lacks most letters
    words = list(sys.argv[1:] if argv is None else argv)
    ours, program = _run.split(words) if words[:1] == ["run"] else (words, [])
    arguments = parser.parse_args(ours, argparse.Namespace(program=program))
    try:
        status = COMMANDS[arguments.command].execute(arguments)
        sys.stdout.flush()
    except argparse.ArgumentTypeError as error:
        commands.choices[arguments.command].error(str(error))
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (TerrazzoError, OSError, ValueError) as error:
        print(f"terrazzo {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    return status
