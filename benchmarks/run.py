"""Time each kernel beside eager torch, torch.compile and NumPy, on the same threads, after checking it."""

import argparse
import os
import statistics
import sys
import time

# These make OpenBLAS run kernels for an older processor, which would flatter us.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

#: A ratio counts for no more than this in the mean, so that one weak peer does not carry it.
RATIO_CAP = 4


def seconds_per_call(contenders, rounds=8, duration=0.1):
    """The best of several medians for each. They take turns, so that drift falls on all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            # The last library's threads spin for a while after their work, and would be in the way.
            time.sleep(0.12)
            call()
            times, end = [], time.perf_counter() + duration
            while (start := time.perf_counter()) < end or len(times) < 3:
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times))
    return best


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(case):
    import torch

    wide = [x.double() if x.is_floating_point() else x for x in case.inputs]
    results = as_tuple(case.ours(*case.inputs))
    for actual, expected in zip(results, as_tuple((case.reference or case.eager)(*wide)), strict=True):
        relative = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}.get(actual.dtype, 0)
        absolute = relative * expected.abs().max().item()
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=absolute)
    return results


def contenders_for(case, with_inductor):
    import torch

    contenders = {"terrazzo": lambda: case.ours(*case.inputs), "eager": lambda: case.eager(*case.inputs)}
    if with_inductor:
        torch.compiler.reset()
        compiled = torch.compile(lambda *inputs: case.eager(*inputs))
        contenders["compile"] = lambda: compiled(*case.inputs)
    if case.numpy:
        arrays = [tensor.numpy() for tensor in case.inputs]
        contenders["NumPy"] = lambda: case.numpy(*arrays)
    return contenders


def measure(case, with_inductor):
    return seconds_per_call(contenders_for(case, with_inductor))


def use_threads(count):
    """Call this before torch or NumPy is imported."""
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TERRAZZO_NUM_THREADS"):
        os.environ[variable] = str(count)


def rate_and_peak(case, results, seconds, threads):
    """A unit, what the kernel reached in it, and what the machine can."""
    import peaks

    if case.flops:
        return "GFLOP/s", case.flops / seconds / 1e9, peaks.flops(threads) / 1e9
    moved = case.moved_bytes or sum(tensor.nbytes for tensor in (*case.inputs, *results))
    writes = sum(tensor.nbytes for tensor in results) > moved / 8
    return "GB/s", moved / seconds / 1e9, peaks.bandwidth(moved, writes, threads) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--inductor", action="store_true", help="add torch.compile, which needs a C++ compiler"
    )
    parser.add_argument("--check", action="store_true", help="check the results and time nothing")
    parser.add_argument("--chart", metavar="FILE", help="draw the table, which needs matplotlib")
    options = parser.parse_args()
    use_threads(options.threads)

    import terrazzo
    import torch
    from cases import CASES

    arch = terrazzo.knobs.runtime.override_arch or terrazzo.runtime.driver.active.get_current_target().arch
    title = f"{arch}, {options.threads} threads, torch {torch.__version__}"
    print(f"{title}. Ratios above 1 favour terrazzo.\n")
    print(
        "| Kernel | ms | Rate | Of peak | vs eager | vs compile | vs NumPy |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    torch.manual_seed(0)
    names, ratios, shares = [], [], []
    for make in CASES:
        case = make()
        if options.only and not any(word in case.name for word in options.only):
            continue
        results = check(case)
        if options.check:
            continue
        times = measure(case, options.inductor)
        ours = times.pop("terrazzo")
        unit, rate, peak = rate_and_peak(case, results, ours, options.threads)
        cells = [case.name, f"{ours * 1e3:.3f}", f"{rate:.0f} {unit}", f"{rate / peak:.0%}"]
        cells += [
            f"{times[peer] / ours:.2f}" if peer in times else "" for peer in ("eager", "compile", "NumPy")
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        names.append(case.name)
        ratios.append(min(times.values()) / ours)
        shares.append(rate / peak)
    if ratios and options.chart:
        import chart

        chart.draw(options.chart, title, names, ratios, shares, RATIO_CAP)
    if ratios:
        mean = statistics.geometric_mean(min(ratio, RATIO_CAP) for ratio in ratios)
        print(f"\nAgainst the best peer of each: geometric mean {mean:.2f}, worst {min(ratios):.2f}.")


if __name__ == "__main__":
    sys.exit(main())
