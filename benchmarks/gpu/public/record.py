"""Record what public packages launch on an H100, at real sizes and with their own configs.

Run it as `terrazzo run --cuda-as-cpu record.py FOLDER PACKAGE`, where the package can be imported.
Each launch becomes a module in FOLDER that needs only `triton`, for compare.py.
"""

import argparse
import collections
import hashlib
import importlib
import random
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from callers import PACKAGES

sys.path.append(str(Path(__file__).parents[3] / "tests" / "support"))
import standalone

_H100 = {"max_shared_mem": 232448, "multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32}
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")


class Recorder:
    def __init__(self):
        #: The text of each launch, by kernel.
        self.launches = collections.defaultdict(set)

    def add(self, src, options):
        module = standalone.Module()
        name = module.spell(src.fn)
        constants = ", ".join(f"{path}: {module.spell(x)}" for path, x in src.constants.items())
        options = {key: options[key] for key in _OPTIONS if options.get(key) is not None}
        self.launches[src.fn.source.file, src.fn.__name__].add(
            f"{module}\n\nOPTIONS = {options}\n"
            f"SOURCE = triton.compiler.ASTSource({name}, {src.signature}, {{{constants}}}, {src.attrs})\n"
        )

    def take_over(self):
        """From now on a launch runs nothing, and a tuner tries four of its configs."""

        def run(fn, *args, grid, warmup, **kwargs):
            _, variant = fn.specialize(*args, **kwargs)
            self.add(variant.src, variant.options)
            return mock.MagicMock(n_regs=64, n_spills=0, metadata=mock.Mock(shared=1024))

        def compile(src, target, options, compile=triton.compile):
            """Inductor's way in. It must be given a real kernel."""
            self.add(src, options)
            return compile(src, target, options)

        def try_config(tuner, *args, config, **kwargs):
            tuner._compile(args, kwargs, config)
            return [1.0] * 3

        def choose(tuner, key, args, kwargs):
            with tuner._launch_of(args):
                configs = tuner.prune_configs(kwargs)
            for config in random.Random(0).sample(configs, min(len(configs), 4)):
                try_config(tuner, *args, config=config, **kwargs)
            return config

        triton.JITFunction.run, triton.compile = run, compile
        triton.runtime.Autotuner._choose, triton.runtime.Autotuner._bench = choose, try_config

    def save(self, folder, package, count):
        """Which launches of a kernel are kept depends on their text alone."""
        for (_, name), texts in self.launches.items():
            digests = sorted((hashlib.sha256(text.encode()).hexdigest()[:4], text) for text in texts)
            for digest, text in digests[:count]:
                (folder / f"{package}.{name.strip('_')}.{digest}.py").write_text(text)


def pose_as_h100():
    """Packages choose their kernels and configs by these."""
    from terrazzo.compat._driver import Utils
    from terrazzo.compat._torch.cuda import driver

    driver._CAPABILITY = 90
    Utils.get_device_properties = lambda self, device: _H100
    torch.cuda.get_device_name = lambda device=None: "NVIDIA H100 80GB HBM3"


def skip_torchs_work():
    """No value matters here, and products and random numbers at these sizes would take the CPU hours."""

    def product(*operands, out=None, **_):
        *_, a, b = operands
        return a.new_zeros(*a.shape[:-1], b.shape[-1]) if out is None else out

    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm", "mm.out", "bmm.out", "addmm.out"):
        library.impl(name, product, "CPU")
    for name in ("normal_", "uniform_"):
        library.impl(name, lambda x, *_, **__: x.fill_(0.5), "CPU")
    return library


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("package", choices=PACKAGES)
    parser.add_argument("--each", type=int, default=1, help="the most launches to keep of a kernel")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    pose_as_h100()
    overrides = skip_torchs_work()  # noqa: F841  (they last as long as it does)
    recorder = Recorder()
    recorder.take_over()
    torch.set_default_device("cuda")
    for name, call in importlib.import_module(f"callers.{options.package}").calls():
        try:
            call()
        except Exception as error:  # its launches so far are worth having
            print(f"{name} stopped: {error!r:.300}", file=sys.stderr)
    recorder.save(options.folder, options.package, options.each)
    print(f"{options.package}: {len(recorder.launches)} kernels")


if __name__ == "__main__":
    main()
