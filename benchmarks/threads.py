"""How much faster a matrix product is on several threads than on one. It runs on every system."""

import argparse
import sys
from pathlib import Path

from run import seconds_per_call

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def speed_up(threads):
    import numpy as np
    from matmul import matmul
    from terrazzo import knobs

    a, b, out = np.ones((3, 1024, 1024), np.float32)

    def on(count):
        knobs.runtime.num_threads = count
        matmul(a, b, out, (256, 256, 64))

    times = seconds_per_call({1: lambda: on(1), threads: lambda: on(threads)}, duration=0.3)
    assert (out == 1024).all()
    return times[1] / times[threads]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--torch", action="store_true", help="import torch, whose threads are then used")
    options = parser.parse_args()
    if options.torch:
        import torch  # noqa: F401
    whose = "torch's" if options.torch else "terrazzo's"
    print(f"{options.threads} of {whose} threads: {speed_up(options.threads):.2f} times the speed of one")


if __name__ == "__main__":
    main()
