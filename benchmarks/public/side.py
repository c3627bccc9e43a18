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


class Call:
    """Calling it returns the function's results, and in training the gradients after them."""

    def __init__(self, function, workload, widened=False):
        self._function, self._trains, self._inputs = function, workload.trains, workload.make_inputs(widened)
        tensors = [each for each in self._inputs if torch.is_tensor(each)]
        self._leaves = [each for each in tensors if each.requires_grad]
        self._originals = [(each.data, each.detach().clone()) for each in tensors if workload.overwrites]
        self._seeds = None

    def __call__(self):
        results = as_list(self._function(*self._inputs))
        if not self._trains:
            return results
        if self._seeds is None:
            torch.manual_seed(1)
            self._seeds = [torch.randn(each.shape).to(each) for each in results]
        return [*results, *torch.autograd.grad(results, self._leaves, self._seeds)]

    def seconds(self):
        for tensor, original in self._originals:
            tensor.copy_(original)
        start = time.perf_counter()
        self()
        return time.perf_counter() - start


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
        torch.save(Call(each.eager, each, widened=True)(), file)
        self._calls = {"eager": Call(each.eager, each)}
        if each.compiles:
            compiled = torch.compile(each.eager, dynamic=each.dynamic)
            self._calls["compile"] = Call(compiled, each)
            self._calls["compile"]()
        return [*self._calls]

    def prepare_ours(self, name, file):
        each = self._workloads[name]
        torch.compiler.reset()
        self._calls = {"terrazzo": Call(each.ours(), each)}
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
            times.append(call.seconds())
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
