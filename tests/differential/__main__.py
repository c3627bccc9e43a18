"""The long run: `python -m tests.differential FIRST_SEED COUNT`. Each fault is printed once it is shrunk."""

import argparse
import collections
import contextlib
import sys

from .compare import examine_each, minimised
from .dealt import Dealt
from .kernels import Statements, generate
from .short import Short
from .tiled import Tiled

#: How many kernels one process judges.
BATCH = 250
STYLES = {"any": Statements, "tiled": Tiled, "dealt": Dealt, "short": Short}

parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, help="how many kernels to generate")
parser.add_argument("--no-shrink", action="store_true", help="print only the seed and the kind of each fault")
parser.add_argument("--only", nargs="+", default=(), metavar="STAGE", help="try only these passes and chips")
parser.add_argument("--style", choices=STYLES, default="any", help="of the kernels")
arguments = parser.parse_args()
style = STYLES[arguments.style]

tally = collections.Counter()
seeds = range(arguments.first, arguments.first + arguments.count)
with contextlib.suppress(KeyboardInterrupt):
    for start in range(0, len(seeds), BATCH):
        cases = [generate(seed, seed % 3 > 0, style) for seed in seeds[start : start + BATCH]]
        for case, verdict in zip(cases, examine_each(cases, only=arguments.only), strict=True):
            tally["faults" if verdict.is_fault else verdict.outcome] += 1
            if verdict.is_fault:
                print(f"seed {case.seed}: {verdict.stage} {verdict.outcome}", flush=True)
                if not arguments.no_shrink:
                    print(minimised(case, verdict), end="\n\n", flush=True)
        print(f"to seed {cases[-1].seed}: {dict(tally)}", file=sys.stderr, flush=True)
print(dict(tally))
sys.exit(bool(tally["faults"]))
