"""Run the conformance suite on a target, and print a table by feature.

Cases run on the target's device, or in the simulator if there is none. They run in other processes, so a
back end may crash or hang. A case that needs what the target's Capabilities say it lacks is "unsupported".

examples:
  terrazzo conform --arch NAME
  terrazzo conform --arch NAME -k atomics -k 'dot.dot[float16'
  terrazzo conform --arch NAME -x

exit status: 0 if no case failed, 1 if one did, 2 for a wrong command line, 3 if the target cannot be tested
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from terrazzo._table import format_table
from terrazzo.errors import TargetError

if TYPE_CHECKING:
    from terrazzo.testing.conformance.runner import Plan, Result, Runner

_WAYS = {"device": "on the device", "simulator": "simulated", "compiler": "compiled only"}
_FLAGS = {"device": [], "simulator": ["--simulate"], "compiler": ["--compile-only"]}
_FAILURES_SHOWN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--arch",
        action="append",
        metavar="NAME",
        help="an architecture; may be repeated (default: the device's)",
    )
    add(
        "-k",
        action="append",
        metavar="TEXT",
        dest="texts",
        help="only the cases whose names have one of these",
    )
    add("-x", "--exit-first", action="store_true", help="stop at the first failure")
    add("-v", "--verbose", action="store_true", help="list each case as it ends, and show every failure")
    add(
        "-j",
        "--jobs",
        type=_positive,
        metavar="N",
        help="how many cases run at once (default: the cores, up to 8)",
    )
    add(
        "--timeout",
        type=_positive,
        default=120,
        metavar="SECONDS",
        help="for each case (default: %(default)s)",
    )
    add("--list", action="store_true", help="print the names of the cases, and run nothing")
    add("--json", action="store_true", help="print a list with each architecture's results")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--simulate", dest="way", action="store_const", const="simulator", help="even if there is a device")
    add(
        "--compile-only",
        dest="way",
        action="store_const",
        const="compiler",
        help="check only that cases compile",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 10**6:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 999999, not {text!r}")
    return int(text)


def execute(arguments: argparse.Namespace) -> int:
    from terrazzo.host.processes import usable_cores
    from terrazzo.testing.conformance.runner import Runner, UnknownArchitecture

    names = _selected(arguments.texts)
    if arguments.list:
        print(*names, sep="\n")
        return 0
    jobs = min(arguments.jobs or min(usable_cores(), 8), len(names))
    try:
        with Runner(jobs, arguments.timeout) as runner:
            return _test(runner, names, arguments)
    except UnknownArchitecture as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except TargetError as error:
        print(f"terrazzo conform: error: {error}", file=sys.stderr)
        return 3
    except KeyboardInterrupt:
        return 130


def _test(runner: Runner, names: Sequence[str], arguments: argparse.Namespace) -> int:
    architectures = ",".join(arguments.arch or [""]).split(",")
    plans = [runner.plan(name, arguments.way) for name in architectures]
    reports: list[dict[str, object]] = []
    status = 0
    for plan in plans:
        with contextlib.closing(runner.run(plan, names)) as stream:
            results = _collect(stream, len(names), arguments)
        if not arguments.json:
            print(*[""] * bool(reports), *_report(plan, results, arguments.verbose), sep="\n", flush=True)
        reports.append({**plan._asdict(), "cases": [result._asdict() for result in results]})
        status |= any(result.is_failure for result in results)
        if status and arguments.exit_first:
            break
    if arguments.json:
        print(json.dumps(reports, indent=2))
    return status


def _selected(texts: Sequence[str] | None) -> list[str]:
    from terrazzo.testing.conformance.catalog import FEATURES, cases

    for text in texts or ():
        if not any(text in name for name in cases()):
            raise argparse.ArgumentTypeError(
                f"no case has {text!r} in its name (see --list); the features are {', '.join(FEATURES)}"
            )
    return [name for name in cases() if any(text in name for text in texts or [""])]


def _collect(stream: Iterator[Result], total: int, arguments: argparse.Namespace) -> list[Result]:
    results, counts = [], sys.stderr.isatty() and not arguments.verbose
    for result in stream:
        results.append(result)
        if arguments.verbose:
            print(
                f"{result.outcome:<11} {result.case}", file=sys.stderr if arguments.json else None, flush=True
            )
        elif counts:
            print(f"{len(results)} of {total} cases\r", end="", file=sys.stderr, flush=True)
        if result.is_failure and arguments.exit_first:
            break
    if counts:
        print("\033[K", end="", file=sys.stderr, flush=True)
    return results


def _report(plan: Plan, results: Sequence[Result], verbose: bool) -> Iterator[str]:
    failures = [result for result in results if result.is_failure]
    shown = failures if verbose else failures[:_FAILURES_SHOWN]
    for result in shown:
        yield f"{result.outcome.upper()} {result.case}"
        again = shlex.join(["terrazzo", "conform", "--arch", plan.arch, *_FLAGS[plan.way], "-k", result.case])
        parts = {"kernel": result.source, "output": result.output}
        blocks = [
            f"{title}:\n{textwrap.indent(text.rstrip(), '  ')}" for title, text in parts.items() if text
        ]
        yield textwrap.indent("\n".join([result.detail, *blocks, f"run it alone: {again}\n"]), "  ")
    if len(failures) > len(shown):
        yield f"{len(failures) - len(shown)} more failed; -v shows them all, and -k chooses among them\n"

    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for result in results:
        tally[result.case.partition(".")[0]]["failed" if result.is_failure else result.outcome] += 1
    total, columns = sum(tally.values(), collections.Counter[str]()), ("passed", "failed", "unsupported")
    rows = [[feature, *(counts[column] for column in columns)] for feature, counts in tally.items()]
    yield format_table(["feature", *columns], rows)
    reasons = collections.Counter(result.detail for result in results if result.outcome == "unsupported")
    yield from (f"unsupported, {count} of them: {reason}" for reason, count in reasons.items())
    yield f"{plan.arch}, {_WAYS[plan.way]}: " + ", ".join(f"{total[column]} {column}" for column in columns)
