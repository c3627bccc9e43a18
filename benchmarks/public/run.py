"""Time public packages, unchanged, beside eager torch and Inductor's C++, after checking their results.

The packages must be installed, and TRITON_TUTORIALS must name the folder of Triton's tutorials. The peers
have a process of their own, with no alias.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

#: Each package, and whether it needs to be told that there is a GPU.
PACKAGES = {
    "liger": False,
    "tutorials": True,
    "inductor": False,
    "fla": True,
    "flag_gems": True,
    "vllm": True,
}
#: A ratio counts for no more than this in the mean, so that one weak peer does not carry it.
RATIO_CAP = 4


class Side:
    """A process that runs `side.py`. Its methods are those of the `Runner` there."""

    def __init__(self, package, *prefix):
        command = [sys.executable, *prefix, Path(__file__).with_name("side.py"), package]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __getattr__(self, method):
        def call(*args):
            print(json.dumps([method, *args]), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())

        return call

    def close(self):
        self._process.communicate()


def seconds_per_call(sides, rounds):
    """The best of several medians for each. They take turns, so that drift falls on all alike."""
    best = dict.fromkeys(sides, math.inf)
    for _ in range(rounds):
        for contender, side in sides.items():
            time.sleep(0.03)  # the last one's threads spin for a while after their work
            best[contender] = min(best[contender], side.median_seconds(contender))
    return best


def measure(package, options, expected):
    """Yields each workload's name and times."""
    alias = ["-m", "terrazzo", "run"] + ["--cuda-as-cpu"] * (PACKAGES[package] or options.cuda_as_cpu)
    with contextlib.closing(Side(package, *alias)) as ours, contextlib.closing(Side(package)) as peers:
        for name in peers.names(options.aside):
            if options.k and not any(word in name for word in options.k):
                continue
            contenders = peers.prepare_peers(name, expected)
            ours.prepare_ours(name, expected)
            if options.rounds:
                sides = {"terrazzo": ours} | dict.fromkeys(contenders, peers)
                yield f"{package}: {name}", seconds_per_call(sides, options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=PACKAGES, metavar="PACKAGE", help=", ".join(PACKAGES))
    parser.add_argument(
        "-k", action="append", metavar="WORD", help="only the workloads with this in their name"
    )
    parser.add_argument("--aside", action="store_true", help="add the workloads that are not tuned to")
    parser.add_argument(
        "--cuda-as-cpu", action="store_true", help="for the packages that do not need it, too"
    )
    parser.add_argument("--rounds", type=int, default=4, help="0 checks the results, and times nothing")
    parser.add_argument("--threads", default="2")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS=options.threads, TERRAZZO_NUM_THREADS=options.threads)
    os.environ.setdefault("OMP_PROC_BIND", "true")  # or the system may wake both threads on one core
    os.environ.setdefault("GEMS_VENDOR", "nvidia")

    print("| Workload | ms | vs eager | vs compile |\n|---|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for package in options.packages:
            for name, times in measure(package, options, os.path.join(folder, "expected")):
                ours = times.pop("terrazzo")
                cells = [
                    f"{times[peer] / ours:.2f}" if peer in times else "" for peer in ("eager", "compile")
                ]
                print(f"| {name} | {ours * 1e3:.3f} | {' | '.join(cells)} |", flush=True)
                ratios.append(min(*times.values(), RATIO_CAP * ours) / ours)
    if ratios:
        mean, behind = statistics.geometric_mean(ratios), sum(ratio < 0.9 for ratio in ratios)
        print(f"\nAgainst the best peer of each of {len(ratios)}: geometric mean {mean:.2f}, ", end="")
        print(f"worst {min(ratios):.2f}, {behind} below 0.9.")


if __name__ == "__main__":
    main()
