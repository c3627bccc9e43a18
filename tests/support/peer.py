"""Upstream Triton as a peer: it compiles a test's kernels, in a Python of its own, for the simulator."""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import types
from pathlib import Path
from unittest import mock

import standalone
import terrazzo
from terrazzo import simulator
from terrazzo.runtime.arguments.paths import leaves
from terrazzo.runtime.driver import simulated_chip


class Peer:
    """Its answers are kept in `folder`, and its process starts only for one that is not there."""

    def __init__(self, python, folder):
        self._python, self._folder, self._process = python, folder, None

    @functools.cached_property
    def package(self):
        """Its folder, which has vendors' headers and tools too."""
        ask = "import importlib.util; print(importlib.util.find_spec('triton').origin)"
        return Path(subprocess.check_output([self._python, "-I", "-c", ask], text=True)).parent

    def close(self):
        if self._process:
            self._process.communicate()

    @contextlib.contextmanager
    def compiling(self, edit=None, buffers=False):
        """Inside this, a launch simulates the peer's code for the active target, after `edit(llir)` if given.

        Yields a list with the answer for each kernel launched. `buffers` allows AMD's buffer accesses.
        """
        launched = []

        def run(fn, *args, grid, warmup, **kwargs):
            at, variant = fn.specialize(*args, **kwargs)
            _, values, arguments, _ = fn._bind(*args, **kwargs)
            code = self.compile(variant.src, variant.target, variant.options, buffers)
            launched.append(code)
            llir = edit(code.llir) if edit else code.llir
            chip = simulated_chip(variant.target)
            kernel = simulator.Kernel(llir, chip, code.num_warps, code.shared, blocks=code.num_ctas)
            names, extents = at.bounds(arguments).values()
            grid = grid(dict(zip(fn.arg_names, arguments, strict=False))) if callable(grid) else grid
            order, maps = _layout(variant.src, code.tensor_maps)
            values, extents, names = ([[*x, None][i] for i in order] for x in (values, extents, names))
            values = [0 if i < 0 else value for i, value in zip(order, values, strict=True)]
            metadata = types.SimpleNamespace(
                tensordesc_meta=maps, global_scratch_size=code.scratch_bytes, cluster_size=code.num_ctas
            )
            kernel(grid, 0, chip.arguments(metadata, grid, values), extents, names)
            return code

        with mock.patch.object(terrazzo.JITFunction, "run", run):
            yield launched

    def compile(self, src, target, options, buffers=False):
        module = standalone.Module()
        name = module.spell(src.fn)
        constants = ", ".join(f"{path}: {module.spell(x)}" for path, x in src.constants.items())
        text = str(module)
        file = self._folder / f"kernel_{_digest(text)}.py"
        _write(file, text)
        request = {
            "file": str(file),
            "name": name,
            "signature": repr(src.signature),
            "constants": f"{{{constants}}}",
            "attrs": repr(_with_small_tensors(src) if target.backend == "hip" and buffers else src.attrs),
            "options": dict(options),
            "target": [target.backend, target.arch, target.warp_size],
        }
        return self.answer(request)

    def answer(self, request):
        """`request` has the arguments of `peer_compiler.compile_kernel`."""
        line = json.dumps(request)
        kept = self._folder / f"answer_{_digest(line)}.json"
        answer = json.loads(kept.read_text() if kept.exists() else self._ask(line))
        assert "error" not in answer, f"the peer cannot compile {request['name']}: {answer['error']}"
        if not kept.exists():
            _write(kept, json.dumps(answer))
        return types.SimpleNamespace(**answer)

    def _ask(self, line):
        if self._process is None:
            # Triton reads many of the knobs that tests set for terrazzo.
            env = {name: x for name, x in os.environ.items() if not name.startswith(("TRITON_", "PYTHON"))}
            env |= {"TRITON_CACHE_DIR": str(self._folder / "cache"), "TRITON_DEFAULT_FP_FUSION": "1"}
            command = [self._python, str(Path(__file__).with_name("peer_compiler.py"))]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
            )
        print(line, file=self._process.stdin, flush=True)
        return self._process.stdout.readline() or '{"error": "its process has ended"}'


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _write(file, text):
    """Other processes may be reading the folder."""
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(file)


def _layout(src, tensor_maps):
    """Which of our numbers each of the peer's parameters is (-1 is a zero), and its placed maps."""
    order, maps, count = [], [], 0
    for _, type in leaves(src.types()).items():
        rank = type.count(",") + 1
        own = [*range(count, count + (2 * rank + 2 if "tensordesc" in type else type != "constexpr"))]
        count += len(own)
        if "tensordesc" in type and tensor_maps:
            maps.append(tensor_maps[len(maps)] | {"parameter": len(order)})
        elif "tensordesc" in type:
            own += [-1, *own[1:-1]]
        order += own
    return order, maps


def _with_small_tensors(src):
    """What Triton's launcher tells its compiler of tensors under 2 GiB, so that it uses buffer accesses."""
    pointers = [path for path, type in leaves(src.types()).items() if type.startswith("*")]
    return src.attrs | {path: [*src.attrs.get(path, []), ["tt.pointer_range", 32]] for path in pointers}
