"""Compare terrazzo's GPU code with upstream Triton's for the same kernels. It needs no device.

TERRAZZO_PEER_PYTHON names a Python that has Triton. A cell is `terrazzo / Triton`; ! marks ours as worse.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import terrazzo
from figures import TARGETS, attempt, figures, our_code, their_code
from launches import LAUNCHES, normal, vector_add
from terrazzo import knobs, simulator

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests" / "support"))
from peer import Peer  # noqa: E402

COLUMNS = {
    "loop": "machine instructions in the main loop, or in a kernel that has none",
    "products": "matrix instructions among them, which show whether a loop is unrolled",
    "barriers": "barriers among them",
    "registers": "of a thread",
    "spills": "words of a thread's stack",
    "shared": "bytes of shared memory",
    "occupancy": "warps that a multiprocessor holds",
    "sectors": "of global memory, simulated",
    "conflicts": "of banks in shared memory, simulated",
    "compile": "milliseconds with an empty cache, in a process that has compiled another kernel",
}
IS_WORSE = {
    "loop": lambda ours, theirs: ours > 1.1 * theirs,
    "spills": lambda ours, theirs: ours > 0 == theirs,
    "occupancy": lambda ours, theirs: ours < theirs,
    **dict.fromkeys(("barriers", "sectors", "conflicts", "compile"), lambda ours, theirs: ours > theirs),
}


def variants(launch):
    """What a launch would compile."""
    found = []

    def run(fn, *args, grid, warmup, **kwargs):
        found.append(fn.specialize(*args, **kwargs)[1])

    with mock.patch.object(terrazzo.JITFunction, "run", run):
        launch()
    return found


def traffic(launch, context):
    with simulator.count() as counts, context:
        result = launch()
    return {
        "sectors": counts.sectors,
        "conflicts": counts.bank_conflicts,
        "result": result.astype(np.float64),
    }


def compare(name, target, peer, options):
    """For each kernel of a launch, its label and both sides' figures. Traffic is that of the whole launch."""
    launch, rows = LAUNCHES[name], []
    for variant in (found := variants(launch)):
        label = f"{name}.{variant.src.name}" if len(found) > 1 else name
        sides = []
        for side, code in (("terrazzo", our_code), ("triton", functools.partial(their_code, peer))):
            dump = options.dump and options.dump / f"{label}.{target}.{side}"
            sides.append(attempt(lambda: figures(code(variant), target, dump), f"{label}, {side}"))  # noqa: B023
        rows.append((label, *sides))
    if {"sectors", "conflicts"} & set(options.columns):
        _, ours, theirs = rows[0]
        for side, context in ((ours, contextlib.nullcontext()), (theirs, peer.compiling(buffers=True))):
            side |= side and attempt(functools.partial(traffic, launch, context), f"simulating {name}")
        if "result" in ours and "result" in theirs:
            error = np.abs(ours["result"] - theirs["result"]).max()
            if not error <= 0.01 * np.abs(theirs["result"]).max():
                sys.exit(f"{name} on {target}: the two results differ by {error}")
    return rows


def cell(column, ours, theirs):
    if column not in ours and column not in theirs:
        return ""
    is_worse = column in ours and column in theirs and column in IS_WORSE
    is_worse = is_worse and IS_WORSE[column](ours[column], theirs[column])
    return f"{'!' * is_worse}{ours.get(column, '-')} / {theirs.get(column, '-')}"


def summarize(pairs, columns):
    pairs = [pair for pair in pairs if all(pair)]
    for column in ("loop", "compile") if pairs else ():
        if column in columns:
            mean = statistics.geometric_mean(ours[column] / theirs[column] for ours, theirs in pairs)
            print(f"\n{column}: {mean:.2f} times Triton's (geometric mean of {len(pairs)})")
    for side, compiler in enumerate(("terrazzo", "Triton") if "compile" in columns and pairs else ()):
        stages = collections.defaultdict(list)
        for pair in pairs:
            for stage, microseconds in pair[side]["stages"].items():
                stages[stage].append(max(microseconds, 1) / 1e3)
        means = (f"{stage} {statistics.geometric_mean(times):.1f}" for stage, times in stages.items())
        print(f"- {compiler}, ms by stage: {', '.join(means)}")


def report(target, names, peer, options):
    knobs.runtime.override_arch = target
    if "compile" in options.columns:
        (variant,) = variants(lambda: vector_add.add(*normal(3, 64), block=64))
        our_code(variant), their_code(peer, variant)
    print(f"\n| {target:34} | {' | '.join(f'{column:>15}' for column in options.columns)} |")
    print(f"|{'-' * 36}|{'----------------:|' * len(options.columns)}")
    pairs = []
    for name in names:
        for label, *pair in compare(name, target, peer, options):
            cells = (f"{cell(column, *pair):>15}" for column in options.columns)
            print(f"| {label:34} | {' | '.join(cells)} |", flush=True)
            pairs.append(pair)
    summarize(pairs, options.columns)


def some_of(choices):
    def parse(text):
        chosen = list(choices) if text == "all" else text.split(",")
        if unknown := set(chosen) - set(choices):
            raise argparse.ArgumentTypeError(f"{unknown.pop()!r} is not one of {', '.join(choices)}, or all")
        return chosen

    return parse


def main():
    legend = "\n".join(["columns:", *(f"  {name:10} {meaning}" for name, meaning in COLUMNS.items())])
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=legend, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], help=f"patterns for: {', '.join(LAUNCHES)}")
    parser.add_argument("-t", "--targets", type=some_of(TARGETS), default="all")
    parser.add_argument("-c", "--columns", type=some_of(COLUMNS), default=[*COLUMNS][:7], help="or all")
    parser.add_argument("--dump", type=Path, help="a folder for both sides' code and main loops")
    parser.add_argument("--keep", type=Path, default=ROOT / "build" / "peer", help="for Triton's results")
    options = parser.parse_args()
    if not (python := os.environ.get("TERRAZZO_PEER_PYTHON")):
        parser.error("TERRAZZO_PEER_PYTHON must name a Python that has Triton")
    if not (names := [name for name in LAUNCHES if any(fnmatch.fnmatch(name, x) for x in options.names)]):
        parser.error(f"no launch has such a name; there are {', '.join(LAUNCHES)}")
    knobs.runtime.simulate = True
    with tempfile.TemporaryDirectory() as empty:
        if "compile" in options.columns:
            knobs.cache.dir, options.keep = empty, Path(empty)
        for folder in filter(None, (options.keep, options.dump)):
            folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(Peer(python, options.keep.resolve())) as peer:
            for target in options.targets:
                report(target, names, peer, options)


if __name__ == "__main__":
    main()
