"""Time fused ufuncs beside eager torch and torch.compile, on the same threads, after checking them."""

import argparse
import statistics
import sys
import timeit

from run import RATIO_CAP, check, measure, use_threads


def layouts(rows, width, dtype):
    """Two standard normal operands, in each arrangement."""
    from cases import normal

    x = normal(rows, width, dtype=dtype)
    return {
        "contiguous": (x, normal(rows, width, dtype=dtype)),
        "broadcast row": (x, normal(width, dtype=dtype)),
        "broadcast column": (x, normal(rows, 1, dtype=dtype)),
        "one transposed": (x, normal(width, rows, dtype=dtype).T),
        "both transposed": (x.T, normal(rows, width, dtype=dtype).T),
    }


def formulas():
    """Each ufunc of two tensors, and the fastest way to write it in eager torch."""
    import terrazzo
    import terrazzo.language as tl
    import torch
    import torch.nn.functional as F

    @terrazzo.ufunc
    def lerp(a, b, w):
        return a + w * (b - a)

    @terrazzo.ufunc
    def swiglu(gate, up):
        return gate * tl.sigmoid(gate) * up

    @terrazzo.ufunc
    def huber(a, b):
        error = tl.abs(a - b)
        if error < 1:
            return 0.5 * error * error
        return error - 0.5

    return {
        "lerp": (lambda a, b: lerp(a, b, 0.3), lambda a, b: torch.lerp(a, b, 0.3)),
        "swiglu": (swiglu, lambda gate, up: F.silu(gate) * up),
        "huber": (huber, lambda a, b: F.huber_loss(a, b.expand_as(a), reduction="none")),
    }, lerp


def call_costs(lerp, calls):
    """The time of a call on 16 elements over that of `torch.add`. Both allocate their result."""
    import torch

    x, y, w = torch.randn(3, 16)
    contenders = {
        "torch.add": lambda: torch.add(x, y),
        "lerp(x, y, 0.3)": lambda: lerp(x, y, 0.3),
        "lerp(x, y, w)": lambda: lerp(x, y, w),
    }
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(20):
        for name, call in contenders.items():
            best[name] = min(best[name], timeit.timeit(call, number=calls))
    torch.testing.assert_close((lerp(x, y, 0.3), lerp(x, y, w)), (x.lerp(y, 0.3), x.lerp(y, w)))
    peer = best.pop("torch.add")
    return {name: seconds / peer for name, seconds in best.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--shape", type=int, nargs=2, default=(1000, 1536), metavar=("ROWS", "WIDTH"))
    parser.add_argument(
        "--inductor", action="store_true", help="add torch.compile, which needs a C++ compiler"
    )
    parser.add_argument("--check", action="store_true", help="check the results and time nothing")
    options = parser.parse_args()
    use_threads(options.threads)

    import torch
    from cases import Case, label

    print(f"{options.threads} threads, torch {torch.__version__}. Ratios above 1 favour terrazzo.\n")
    print("| Ufunc | ms | vs eager | vs compile |\n|---|--:|--:|--:|")
    torch.manual_seed(0)
    (pairs, lerp), ratios = formulas(), []
    for name, dtype in [*((name, torch.float32) for name in pairs), ("swiglu", torch.bfloat16)]:
        for layout, inputs in layouts(*options.shape, dtype).items():
            case = Case(f"{label(name, inputs[0])}, {layout}", inputs, *pairs[name])
            if options.only and not any(word in case.name for word in options.only):
                continue
            check(case)
            if options.check:
                continue
            times = measure(case, options.inductor)
            ours = times.pop("terrazzo")
            cells = [f"{times[peer] / ours:.2f}" if peer in times else "" for peer in ("eager", "compile")]
            print(f"| {case.name} | {ours * 1e3:.3f} | {' | '.join(cells)} |", flush=True)
            ratios.append(min(times.values()) / ours)
    if ratios:
        mean = statistics.geometric_mean(min(ratio, RATIO_CAP) for ratio in ratios)
        print(f"\nAgainst the best peer of each: geometric mean {mean:.2f}, worst {min(ratios):.2f}.")
    for name, cost in call_costs(lerp, calls=2 if options.check else 5000).items():
        if not options.check:
            print(f"`{name}` on 16 elements costs {cost:.2f}x `torch.add`.")


if __name__ == "__main__":
    sys.exit(main())
