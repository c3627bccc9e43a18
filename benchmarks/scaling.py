"""How time per element and extra memory grow with ten times the data, for each kernel and its peers."""

import argparse
import ctypes
import re
from pathlib import Path

from run import as_tuple, contenders_for, seconds_per_call, use_threads


def growing_cases():
    """Each takes a factor. Even at 1 the data of those bound by memory is too much for the caches."""
    import cases

    return {
        "vector add": lambda k: cases.add_case(k << 23),
        "softmax": lambda k: cases.softmax_case(k * 2048, 4096),
        "layer norm": lambda k: cases.layer_norm_case(k * 2048, 4096),
        "cross-entropy, wider rows": lambda k: cases.cross_entropy_case(512, k * 32768),
        "cumsum": lambda k: cases.cumsum_case(k * 2048, 4096),
        "matrix-vector": lambda k: cases.matvec_case(k * 4096, 4096),
        "matmul, more rows": lambda k: cases.matmul_case(1024, (256, 256, 64), rows=k * 1024),
        "attention, more heads": lambda k: cases.attention_case(k * 8, 1024, 64),
    }


def extra_megabytes(call):
    """The most memory that a call holds beyond its inputs and its results. Linux only."""

    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, results = resident("VmRSS"), as_tuple(call())
    return max(resident("VmHWM") - before - sum(result.nbytes for result in results), 0) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--inductor", action="store_true", help="add torch.compile")
    options = parser.parse_args()
    use_threads(options.threads)

    print("At ten times the data: the growth of the time per element, and the MB of extra memory.\n")
    print("| Kernel | terrazzo | eager | compile | NumPy |\n|---|--:|--:|--:|--:|")
    for name, make in growing_cases().items():
        figures = []
        for factor in (1, 10):
            contenders = contenders_for(make(factor), options.inductor)
            times = seconds_per_call(contenders, rounds=2)
            figures.append(
                {who: (times[who] / factor, extra_megabytes(call)) for who, call in contenders.items()}
            )
        small, large = figures
        cells = [
            f"{large[who][0] / small[who][0]:.2f}, {large[who][1] - small[who][1]:+.0f}"
            if who in small
            else ""
            for who in ("terrazzo", "eager", "compile", "NumPy")
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
