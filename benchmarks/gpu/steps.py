"""Named steps on a GPU that report as lines of JSON, so that scripts/check_gpu.py can outlive one of them."""

import argparse
import json
import sys
from pathlib import Path

import torch

# Ahead of the installed packages, since one that comes with `transformers` is called `kernels` too.
sys.path[1:1] = [str(Path(__file__).parents[2] / x) for x in ("benchmarks", "examples", "tests/support")]


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="use sizes that a simulator can run")
    parser.add_argument("--only", default="", help="run only the steps whose names contain this")
    parser.add_argument("--after", help="start after the step of this name")
    return parser


def run(steps, options):
    """`steps` has a function for each name, which returns a dict. The result is the exit status."""
    import terrazzo

    driver = terrazzo.runtime.driver.active
    device, failed = driver.get_active_torch_device(), False
    names = [*steps][[*steps].index(options.after) + 1 if options.after else 0 :]
    for name in (name for name in names if options.only in name):
        print(json.dumps({"name": name, "error": "it crashed, or did not end"}), flush=True)
        torch.manual_seed(0)
        try:
            with device:
                result = steps[name]()
        except Exception as error:  # the other steps are still worth knowing about
            result, failed = {"error": f"{type(error).__name__}: {error}"}, True
        print(json.dumps({"name": name, **result}), flush=True)
        # After a fault on the device this raises, and only a new process can go on.
        driver.get_device_interface().synchronize()
    print(json.dumps({"name": None}))
    return int(failed)
