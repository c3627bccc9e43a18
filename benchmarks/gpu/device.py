"""Time each kernel on the GPU after checking it, beside eager torch. Prints a line of JSON for each.

With --triton the same kernels go through an installed Triton. scripts/check_gpu.py runs both, and compares.
"""

import argparse
import functools
import importlib
import json
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))


def stand_in_triton():
    """Make the kernels' `import terrazzo` give Triton."""
    for name in ("", ".language", ".testing"):
        sys.modules[f"terrazzo{name}"] = importlib.import_module(f"triton{name}")


def make_cases(small):
    import cases

    rows, width, side, length = (4, 256, 128, 128) if small else (4096, 4096, 4096, 4096)
    yield cases.add_case(4 * rows * width)
    yield cases.swiglu_case(4 * rows * width, torch.bfloat16)
    yield cases.gelu_case(rows, width, torch.bfloat16)
    yield cases.softmax_case(rows, width)
    yield cases.softmax_case(rows, 781)
    yield cases.layer_norm_case(rows, width)
    yield cases.rms_norm_case(rows, width)
    yield cases.rope_case(rows, 32, 64)
    yield cases.transpose_case(side, side)
    yield cases.cumsum_case(rows, width)
    yield cases.matmul_case(side, (128, 128, 32), torch.float16)
    yield cases.matmul_case(side, (128, 128, 64), torch.bfloat16)
    yield cases.attention_case(1 if small else 32, length, 64, torch.float16, (64, 64))


def launch_microseconds(synchronize, count):
    """What the host spends on one launch."""
    from cases import vector_add

    x = torch.zeros(1024)
    torch.set_default_device(None)  # it slows every method of a tensor
    vector_add.add(x, x, x)
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        vector_add.add_kernel[(1,)](x, x, x, 1024, 1024)
    elapsed = time.perf_counter() - start
    synchronize()
    return elapsed / count * 1e6


def measure(case, milliseconds):
    from run import check
    from terrazzo.testing import do_bench

    start = time.perf_counter()
    case.ours(*case.inputs)
    result = {"first_call_s": time.perf_counter() - start}
    check(case)
    for key, function in (("ms", case.ours), ("torch_ms", case.eager)):
        call = functools.partial(function, *case.inputs)
        result[key] = do_bench(call, milliseconds / 4, milliseconds, return_mode="median")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", action="store_true", help="compile with Triton")
    parser.add_argument("--small", action="store_true", help="use sizes that a simulator can run")
    parser.add_argument("--only", default="", help="run only the cases whose names contain this")
    options = parser.parse_args()
    if options.triton:
        stand_in_triton()
    import terrazzo

    driver = terrazzo.runtime.driver.active
    torch.set_default_device(driver.get_active_torch_device())
    torch.manual_seed(0)
    failed = False
    for case in make_cases(options.small):
        if options.only not in case.name:
            continue
        try:
            result = measure(case, 1 if options.small else 100)
        except Exception as error:  # the other kernels are still worth knowing about
            result, failed = {"error": f"{type(error).__name__}: {error}"}, True
        print(json.dumps({"name": case.name, **result}), flush=True)
    cost = launch_microseconds(driver.get_device_interface().synchronize, 3 if options.small else 500)
    print(json.dumps({"name": "one launch, on the host", "ms": cost / 1e3}))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
