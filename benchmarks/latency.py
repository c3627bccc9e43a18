"""Time what a user waits for: compiling, starting from the cache, tuning, launching, and a second thread."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def elapsed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def softmax_launch(block):
    import numpy as np
    from softmax import softmax_kernel

    x = np.ones((1, 1000), np.float32)
    return lambda: softmax_kernel[(1,)](x, x.copy(), 1000, BLOCK=block)


def matmul_launch(n, tile):
    import numpy as np
    from matmul import matmul

    a, b, out = np.ones((3, n, n), np.float32)
    return lambda: matmul(a, b, out, tile)


def load_compiler():
    """So that a compile is timed without the imports that only a process's first one pays for."""
    import numpy as np
    from vector_add import add

    add(*np.ones((3, 8), np.float32))


def compile_softmax(block):
    load_compiler()
    return elapsed(softmax_launch(int(block)))


def compile_matmul(*tile):
    load_compiler()
    return elapsed(matmul_launch(16, tuple(map(int, tile))))


def first_result():
    import numpy  # noqa: F401

    return elapsed(lambda: softmax_launch(1024)())


def tune():
    import numpy as np
    import terrazzo
    from matmul import matmul_kernel, strides

    configs = [
        terrazzo.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=4 if m * n <= 8192 else 8)
        for m in (32, 64, 128, 256)
        for n in (64, 128, 256)
        for k in (32, 64)
    ]
    tuned = terrazzo.autotune(configs, key=["M", "N", "K"])(matmul_kernel)
    a, b, c = np.ones((3, 512, 512), np.float32)
    launch = tuned[lambda meta: (terrazzo.cdiv(512, meta["TILE_M"]), terrazzo.cdiv(512, meta["TILE_N"]))]
    return elapsed(lambda: launch(a, b, c, 512, 512, 512, *strides(a), *strides(b), *strides(c)))


def thread_gain():
    from threads import speed_up

    return speed_up(2)


def launch_cost(tuned=False):
    import terrazzo
    import torch
    from vector_add import add_kernel

    x, y, out = torch.ones(3, 16)
    calls = [lambda: add_kernel[(1,)](x, y, out, 16, 16), lambda: torch.add(x, y)]
    if tuned:
        tuner = terrazzo.autotune([terrazzo.Config({"BLOCK": size}) for size in (16, 32)], key=["n"])(
            add_kernel
        )
        calls[0] = lambda: tuner[(1,)](x, y, out, 16)
    ours, peer = (min(timeit.repeat(call, number=5000, repeat=20)) / 5000 for call in calls)
    return ours / peer


def in_new_process(cache, function, *arguments):
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    environment = os.environ | {"TERRAZZO_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def report(name, unit, function, *arguments, warm=False, repeats=5):
    """The median over new processes, each with an empty cache or, if `warm`, one filled by a run before."""
    figures = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(1 + warm):
                figure = in_new_process(cache, function, *arguments)
            figures.append(figure)
    print(f"| {name} | {statistics.median(figures):.3g}{unit} |", flush=True)


def main():
    print("| Wait | Figure |\n|---|--:|")
    report("Compile softmax, block of 1,024", " s", compile_softmax, 1024)
    report("Compile softmax, block of 65,536", " s", compile_softmax, 65536)
    report("Compile matmul, tile 32x32x32", " s", compile_matmul, 32, 32, 32)
    report("Compile matmul, tile 256x256x64", " s", compile_matmul, 256, 256, 64)
    report("From `import numpy` to a first result, empty cache", " s", first_result)
    report("From `import numpy` to a first result, cached kernel", " s", first_result, warm=True)
    report("First call over 24 matmul configs at 512^3", " s", tune, repeats=1)
    report("The same call in the next process", " s", tune, warm=True, repeats=1)
    report("Speed of two threads over one, matmul at 1024^3", "x", thread_gain, repeats=1)
    report("Cost of a cached launch over `torch.add` on 16 elements", "x", launch_cost, repeats=1)
    report("The same for an autotuned kernel", "x", launch_cost, True, repeats=1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(globals()[sys.argv[1]](*sys.argv[2:]))
    else:
        main()
