"""Time each kernel on the GPU after checking it, beside torch, which calls cuBLAS and its own attention.

With --triton the same kernels and configs go through an installed Triton. scripts/check_gpu.py runs both.
"""

import functools
import importlib
import sys
import time

import steps
import torch


def stand_in_triton():
    """Make the kernels' `import terrazzo` give Triton."""
    for name in ("", ".language", ".testing", ".tools", ".tools.tensor_descriptor"):
        sys.modules[f"terrazzo{name}"] = importlib.import_module(f"triton{name}")
    sys.modules["terrazzo"].set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


def measure(make_case, milliseconds):
    from run import check
    from terrazzo.testing import do_bench

    case, start = make_case(), time.perf_counter()
    case.ours(*case.inputs)
    result = {"first_call_s": time.perf_counter() - start, "flops": case.flops}
    check(case)
    for key, function in (("ms", case.ours), ("torch_ms", case.eager)):
        call = functools.partial(function, *case.inputs)
        result[key] = do_bench(call, milliseconds / 4, milliseconds, return_mode="median")
    return result


def measure_launch(make_launch, count):
    """What the host spends on one launch, beside `torch.add`."""
    import terrazzo

    x, result = torch.zeros(64, 64, dtype=torch.float16), {}
    synchronize = terrazzo.runtime.driver.active.get_device_interface().synchronize
    for key, launch in (("ms", make_launch(x)), ("torch_ms", lambda: torch.add(x, x, out=x))):
        rounds = []
        with torch._C.DisableTorchFunction():  # the default device slows every method of a tensor
            for _ in range(3):
                synchronize()
                start = time.perf_counter()
                for _ in range(count):
                    launch()
                rounds.append((time.perf_counter() - start) / count * 1e3)
        result[key] = min(rounds)
    return result


def main():
    parser = steps.parser(__doc__)
    parser.add_argument("--triton", action="store_true", help="compile with Triton")
    options = parser.parse_args()
    if options.triton:
        stand_in_triton()
    from workloads import LAUNCHES, kernel_cases

    milliseconds, count = (1, 1) if options.small else (100, 500)
    cases = {
        name: functools.partial(measure, x, milliseconds) for name, x in kernel_cases(options.small).items()
    }
    launches = {name: functools.partial(measure_launch, x, count) for name, x in LAUNCHES.items()}
    return steps.run(cases | launches, options)


if __name__ == "__main__":
    sys.exit(main())
