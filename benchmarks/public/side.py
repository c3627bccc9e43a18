"""One side of the comparison. It takes calls of a `Runner`'s methods as lines of JSON, and answers so."""

import importlib
import json
import os
import statistics
import sys
import time

import torch

#: The error that is allowed, as a share of the result's largest magnitude.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def as_list(results):
    return [each for each in results if each is not None] if isinstance(results, tuple | list) else [results]


def call_of(function, inputs, trains):
    """A function of no arguments. It returns the results, and in training the gradients after them."""
    leaves = [each for each in inputs if getattr(each, "requires_grad", False)]
    seeds = []

    def train():
        results = as_list(function(*inputs))
        if not seeds:
            torch.manual_seed(1)
            seeds.extend(torch.randn(each.shape).to(each) for each in results)
        return [*results, *torch.autograd.grad(results, leaves, seeds)]

    return train if trains else torch.no_grad()(lambda: as_list(function(*inputs)))


class Runner:
    def __init__(self, package):
        self._workloads = {each.name: each for each in importlib.import_module(f"workloads.{package}").ALL}
        self._calls = {}

    def names(self, aside):
        return [name for name, each in self._workloads.items() if aside or not each.aside]

    def prepare_peers(self, name, file):
        """Leaves the results of eager torch in fp32 in `file`, and returns the peers' names."""
        each = self._workloads[name]
        torch.compiler.reset()
        torch.save(call_of(each.eager, each.make_inputs(widened=True), each.trains)(), file)
        self._calls = {"eager": call_of(each.eager, each.make_inputs(), each.trains)}
        if each.compiles:
            compiled = torch.compile(each.eager, dynamic=each.dynamic)
            self._calls["compile"] = call_of(compiled, each.make_inputs(), each.trains)
            self._calls["compile"]()
        return [*self._calls]

    def prepare_ours(self, name, file):
        each = self._workloads[name]
        torch.compiler.reset()
        self._calls = {"terrazzo": call_of(each.ours(), each.make_inputs(), each.trains)}
        results = self._calls["terrazzo"]()
        for actual, expected in zip(results, torch.load(file), strict=True):
            allowed = (
                max(TOLERANCES.get(actual.dtype, 0), TOLERANCES[each.dtype]) * expected.abs().max().item()
            )
            torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=allowed)

    def median_seconds(self, contender, duration=0.08):
        call, times = self._calls[contender], []
        end = time.perf_counter() + duration
        while (start := time.perf_counter()) < end or (len(times) < 3 and start < end + 4 * duration):
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def main():
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # the packages print
        runner = Runner(sys.argv[1])
        for line in sys.stdin:
            method, *args = json.loads(line)
            print(json.dumps(getattr(runner, method)(*args)), file=answers, flush=True)


if __name__ == "__main__":
    main()
