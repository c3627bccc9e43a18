"""The fixture `mode`, which runs a test once for each way of running its kernels.

By default those are the CPU and the interpreter. With `--arch`, they are GPUs.
"""

import json
from pathlib import Path

import pytest
import terrazzo
from terrazzo import ir
from terrazzo.plugin.registry import registry
from terrazzo.runtime.jit import JITFunction, KernelInterface
from terrazzo.testing.conformance.copies import run_on_copies


def pytest_addoption(parser):
    group = parser.getgroup("GPU modes")
    group.addoption("--arch", default="", help="simulate these GPUs, such as sm80,gfx942, and not the CPU")
    group.addoption(
        "--compile-only", action="store_true", help="compile for --arch, and then let the CPU do the launch"
    )
    group.addoption(
        "--on-device",
        action="store_true",
        help="copy each launch's arrays to the active device, and run there",
    )
    group.addoption("--missed-ops", metavar="FILE", help="list in FILE the ops that no test ran")
    group.addoption("--sample", action="store_true", help="with --missed-ops, skip the tests with no new op")


def pytest_configure(config):
    config.addinivalue_line("markers", "fails_an_assertion: a kernel does, so a real device cannot go on")
    config.addinivalue_line("markers", "archs(*names): the test is about these GPUs, which are its modes")
    if config.option.compile_only and (config.option.on_device or not config.option.arch):
        raise pytest.UsageError("--compile-only needs --arch, and excludes --on-device")
    if config.option.missed_ops:
        config.pluginmanager.register(
            OpCoverage(config.option.missed_ops, config.option.sample), "op_coverage"
        )


def _gpu_modes(option):
    return option.arch.split(",") if option.arch else ["device"] * option.on_device


def pytest_generate_tests(metafunc):
    if "mode" in metafunc.fixturenames:
        option, marker = metafunc.config.option, metafunc.definition.get_closest_marker("archs")
        modes = _gpu_modes(option) or ["cpu", "interpreter"]
        if marker:
            modes = [arch for arch in marker.args if not option.arch or arch in modes]
        metafunc.parametrize("mode", modes, indirect=True)


def pytest_collection_modifyitems(config, items):
    if _gpu_modes(config.option):  # the other tests would only repeat themselves
        config.hook.pytest_deselected(items=[item for item in items if "mode" not in item.fixturenames])
        items[:] = [item for item in items if "mode" in item.fixturenames]


@pytest.fixture
def mode(request, monkeypatch):
    """Its value is "cpu", "interpreter", a GPU's architecture, or "device"."""
    name, option = request.param, request.config.option
    monkeypatch.setenv("TERRAZZO_INTERPRET", str(int(name == "interpreter")))
    if name in ("cpu", "interpreter"):
        return name
    if option.on_device and request.node.get_closest_marker("fails_an_assertion"):
        pytest.skip("a failed assertion ends a device's context, and with it every later test")
    if option.on_device and name != "device" and not _device_runs(name):
        pytest.skip(f"the device cannot run code for {name}")
    if option.compile_only and not request.node.get_closest_marker("archs"):
        _intercept(monkeypatch, lambda run, *args, **kwargs: _compile_first(name, run, *args, **kwargs))
    elif name != "device":
        monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", name)
        if not option.on_device:
            monkeypatch.setenv("TERRAZZO_SIMULATE", "1")
    if option.on_device:
        _intercept(monkeypatch, _run_on_device)
    if coverage := request.config.pluginmanager.get_plugin("op_coverage"):
        coverage.watch(name, monkeypatch)
    return name


def _device_runs(arch):
    wanted, present = registry().parse_architecture(arch), terrazzo.driver.active.get_current_target()
    is_older = (
        isinstance(wanted.arch, int) and wanted.backend == present.backend and wanted.arch < present.arch
    )
    return wanted == present or is_older


def _intercept(monkeypatch, wrapper):
    """Have `wrapper(run, kernel, *args, **kwargs)` make every launch."""
    run = JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda *args, **kwargs: wrapper(run, *args, **kwargs))
    monkeypatch.setattr(JITFunction, "__getitem__", KernelInterface.__getitem__)


def _compile_first(arch, run, *args, **kwargs):
    compiled = run(*args, **kwargs | {"arch": arch, "warmup": True})
    assert compiled.kernel.startswith(b"\x7fELF")
    return run(*args, **kwargs)


def _run_on_device(run, *args, **kwargs):
    driver = terrazzo.driver.active
    return run_on_copies(driver, driver.get_active_torch_device().type, run, *args, **kwargs)


class OpCoverage:
    """Records the ops that run in each mode. If it `samples`, it skips the tests that bring no new one."""

    def __init__(self, path, samples):
        self.path, self.samples = Path(path), samples
        self.seen = {}

    def watch(self, mode, monkeypatch):
        from terrazzo.runtime import sources
        from terrazzo.runtime.compile import pipeline

        seen, build, chosen = self.seen.setdefault(mode, set()), sources.ASTSource.build, []

        def build_if_new(*args):
            function = build(*args)
            kinds = {op.kind.name for op in pipeline.clean(function).body.walk()}
            if self.samples and not chosen and kinds <= seen:
                pytest.skip("it has no new op")
            chosen.append(function)
            seen.update(kinds)
            return function

        monkeypatch.setattr(sources.ASTSource, "build", build_if_new)
        monkeypatch.setenv("TERRAZZO_ALWAYS_COMPILE", "1")

    def pytest_sessionfinish(self):
        ops = {name for name in ir.table.TABLE if "." not in name}  # the others belong to a back end
        missed = {mode: sorted(ops - seen) for mode, seen in self.seen.items()}
        self.path.write_text(json.dumps(missed))
