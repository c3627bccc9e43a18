"""Compare terrazzo's machine code with Triton's for the launches that record.py has saved.

It needs no device. TERRAZZO_PEER_PYTHON names a Python that has Triton. A cell is `terrazzo / Triton`.
"""

import argparse
import contextlib
import json
import math
import os
import runpy
import statistics
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import terrazzo.compat
from terrazzo import knobs
from terrazzo.runtime.driver import current_target

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[3] / "tests" / "support")]
from figures import TARGETS, attempt, figures, our_code, their_code
from peer import Peer

COLUMNS = ("instructions", "loop", "wgmma", "registers", "spills", "shared", "occupancy", "compile")
MOST_INSTRUCTIONS = 1.3
MOST_THREADS = 1024


def ratio(column, ours, theirs):
    """A main loop's length is taken for each of its multiplications, since either may be unrolled."""
    unrolling = ours["work"] / theirs["work"] if column == "loop" and ours["work"] and theirs["work"] else 1
    return ours[column] / theirs[column] / unrolling


MISSES = {
    "spills more": lambda ours, theirs: ours["spills"] > theirs["spills"],
    "loses wgmma": lambda ours, theirs: theirs["wgmma"] > 0 == ours["wgmma"],
    "is longer": lambda *sides: ratio("instructions", *sides) > MOST_INSTRUCTIONS,
    "has a longer loop": lambda *sides: ratio("loop", *sides) > MOST_INSTRUCTIONS,
}


def measure(file, target, peer, options):
    """Both sides' figures. A side that cannot compile the kernel, or fit it on the chip, has none."""
    launch = runpy.run_path(str(file), run_name=file.stem.replace(".", "_"))
    variant = SimpleNamespace(src=launch["SOURCE"], options=launch["OPTIONS"], target=current_target())
    if variant.options.get("num_warps", 4) * variant.target.warp_size > MOST_THREADS:
        return {}, {}  # Triton refuses it only when it is launched

    def side(name, code):
        dump = options.dump and options.dump / f"{file.stem}.{target}.{name}"
        return attempt(lambda: figures(code(), target, dump), f"{file.stem}, {name}")

    kept = options.keep / f"{file.stem}.{target}.json"
    if options.dump or not kept.exists():
        kept.write_text(json.dumps(side("triton", lambda: their_code(peer, variant))))
    if not (theirs := json.loads(kept.read_text())).get("occupancy"):
        return {}, {}
    return side("terrazzo", lambda: our_code(variant)), theirs


def misses(ours, theirs):
    return [name for name, holds in MISSES.items() if holds(ours, theirs)] if ours else ["is refused"]


def summarize(results, has_cold_cache):
    print(f"\n{len(results)} kernels that Triton compiles and the chip holds")
    for miss in ("is refused", *MISSES):
        print(f"{sum(miss in misses(*pair) for pair in results):5} {miss}")
    for column in ("instructions", "loop", "compile")[: 2 + has_cold_cache]:
        ratios = [ratio(column, *pair) for pair in results if all(pair)] or [math.nan]
        print(f"{column}: {statistics.geometric_mean(ratios):.2f} times Triton's (geometric mean)")


def report(files, target, peer, options):
    knobs.runtime.override_arch = target
    print(f"| {target:58} | {' | '.join(f'{column:>15}' for column in COLUMNS)} | Misses |")
    print(f"|{'-' * 60}|{'----------------:|' * len(COLUMNS)}---|")
    results = []
    for file in files:
        ours, theirs = measure(file, target, peer, options)
        if theirs:
            cells = " | ".join(f"{ours.get(x, '-')} / {theirs[x]}".rjust(15) for x in COLUMNS)
            print(f"| {file.stem:58} | {cells} | {', '.join(misses(ours, theirs))} |", flush=True)
            results.append((ours, theirs))
    summarize(results, options.cold)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-t", "--target", choices=TARGETS, default="sm90")
    parser.add_argument(
        "--cold", action="store_true", help="empty both caches, so that compile times compare"
    )
    parser.add_argument("--dump", type=Path, help="a folder for both sides' code and main loops")
    parser.add_argument("--keep", type=Path, help="for Triton's results; the default is beside the files")
    options = parser.parse_args()
    if not (python := os.environ.get("TERRAZZO_PEER_PYTHON")):
        parser.error("TERRAZZO_PEER_PYTHON must name a Python that has Triton")
    terrazzo.compat.install()
    options.keep = options.keep or options.files[0].parent / "peer"
    with tempfile.TemporaryDirectory() as empty:
        if options.cold:
            knobs.cache.dir, options.keep = empty, Path(empty)
        for folder in filter(None, (options.keep, options.dump)):
            folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(Peer(python, options.keep.resolve())) as peer:
            report(options.files, options.target, peer, options)


if __name__ == "__main__":
    main()
