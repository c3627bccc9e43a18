"""Plugins are installed for a child process, since a process finds its plugins once."""

import pytest
from terrazzo.plugin import Driver
from terrazzo.plugin.registry import Registry

#: A family whose binaries are IR text, which its driver interprets.
TOY = """
from terrazzo import interpreter, ir, knobs
import os

launches = []

class toy_knobs(knobs.base_knobs):
    level = knobs.env_int("TRITON_TOY_LEVEL", 1, affects_code=True)

class ToyBackend(Backend):
    def hash(self):
        return ""

    def stages(self, options):
        def assemble(function, metadata):
            metadata.update(level=knobs.toy.level, compiler=os.getpid())
            return ir.to_text(function).encode()
        return [Stage("bin", assemble)]

class ToyDriver(Driver):
    is_active = classmethod(lambda cls: not os.environ.get("NO_TOY"))
    get_current_target = lambda self: Target("toy", "toy1", 8)
    get_device_properties = lambda self, device: {}
    get_current_stream = lambda self, device=None: 40 + device

    def load(self, binary, metadata, target, device):
        def launch(grid, stream, args):
            launches.append((target.arch, device, stream))
            interpreter.run(ir.parse(binary.decode()), grid, args)
        return launch

@hookimpl
def terrazzo_family():
    parse = lambda name: Target("toy", name, 8) if name in ("toy1", "toy2") else None
    extras = {"toy": "plugin_toy"}
    return Family("toy", "toy", ("toy",), ("toy1", "toy2"), parse, ToyBackend, lambda: ToyDriver, extras)

@hookimpl
def terrazzo_knobs():
    return {"toy": toy_knobs()}

class Tensor:
    def __init__(self, array, index):
        self.array, self.dtype, self.device = array, array.dtype, f"toy:{index}"

    def data_ptr(self):
        return self.array.ctypes.data
"""

ATTEMPT = """
    def attempt(action):
        try:
            print(action())
        except (terrazzo.errors.TargetError, ValueError) as error:
            print(error)
"""


def test_a_launch_goes_where_its_tensors_are(install_plugin, python):
    install_plugin("toy", TOY)
    code = """
    from terrazzo.language.extra.toy import Tensor, launches

    @terrazzo.jit
    def nothing(a, b):
        pass

    on_toy = Tensor(np.zeros(8, np.int32), 1)
    print(fill[(1,)](on_toy, 4).metadata.target.backend, on_toy.array[7], filled(4))
    print(nothing[(1,)](1, 2).metadata.target.backend, launches)
    cpu = terrazzo.plugin.registry.registry().plugins["cpu"].family.driver_class()
    terrazzo.driver.set_active(cpu())
    print(nothing[(1,)](1, 2).metadata.target.backend)
    attempt(lambda: nothing[(1,)](on_toy, (1, on_toy.array)))
    attempt(lambda: fill[(1,)](on_toy.array, 4)[(1,)](on_toy))
    on_toy.device = "other:0"
    attempt(lambda: fill[(1,)](on_toy, 4))
    """
    lines = python(ATTEMPT + code).splitlines()
    assert lines[:3] == ["toy 4 True", "toy [('toy1', 1, 41), ('toy1', 0, 40)]", "cpu"]
    assert "'a' is on toy:1 and 'b[1]' is on cpu" in lines[3]
    assert "compiled for cpu" in lines[4] and "on a toy device" in lines[4]
    assert lines[5] == "no plugin runs kernels on 'other' tensors"


def test_an_override_compiles_for_a_device_that_is_absent(install_plugin, python):
    install_plugin("toy", TOY)
    code = """
    print(terrazzo.driver.active.get_current_target().backend)
    print(fill.warmup(np.zeros(8), 1, grid=(1,)).metadata.target.arch)
    attempt(lambda: filled(1))
    """
    assert python(ATTEMPT + code, NO_TOY=1, TERRAZZO_OVERRIDE_ARCH="toy2").splitlines() == [
        "cpu",
        "toy2",
        "the kernel is compiled for toy toy2, and there is no such device",
    ]


def test_default_backend(install_plugin, python):
    install_plugin("toy", TOY)
    code = """
    for name, absent in [("", ""), ("cpu", ""), ("toy", "1"), ("nonsense", "")]:
        knobs.runtime.default_backend, os.environ["NO_TOY"] = name, absent
        attempt(lambda: type(terrazzo.driver)().active.get_current_target().backend)
    """
    lines = python(ATTEMPT + code).splitlines()
    assert lines[:2] == ["toy", "cpu"] and "finds no device" in lines[2] and "plugins in use are" in lines[3]


def test_a_plugins_knobs_are_in_the_key_and_go_with_the_job(install_plugin, python):
    install_plugin("toy", TOY)
    code = """
    from terrazzo.runtime import compile_workers
    for level in (1, 2, 1):
        knobs.toy.level = level
        with terrazzo.AsyncCompileMode(compile_workers()):
            kernel = fill.warmup(np.int32, 1, grid=(1,))
        print(kernel.metadata.level, kernel.metadata.compiler != os.getpid())
    """
    assert python(code).splitlines() == ["1 True", "2 True", "1 True"]


def test_a_plugin_can_add_a_stage_and_its_code_is_in_the_key(install_plugin, python):
    code = """
    @hookimpl
    def terrazzo_edit_pipeline(stages):
        stages.insert(0, Stage("mark", lambda function, metadata: metadata.update(mark=MARK) or function))
    """
    for mark in ("first", "second"):
        install_plugin("marker", code.replace("MARK", repr(mark)))
        assert python("print(fill[(1,)](np.zeros(8), 1).metadata.mark)") == mark


def test_broken_plugins_are_named_and_stop_no_other(install_plugin, python):
    install_plugin("raises", "raise OSError('no library')")
    install_plugin("exits", "raise SystemExit(1)")
    install_plugin("old", "TERRAZZO_API_VERSION = 0")
    install_plugin("new", "TERRAZZO_API_VERSION = API_VERSION + 1")
    install_plugin("hook", "@hookimpl\ndef terrazzo_family(): return 1 / 0")
    install_plugin("typo", "@hookimpl\ndef terrazzo_familly(): pass")
    install_plugin("wrong", "@hookimpl\ndef terrazzo_family(): return 'text'")
    code = """
    import warnings
    with warnings.catch_warnings(record=True) as caught:
        assert filled(1)
    print(*[warning.message for warning in caught], sep="\\n")
    """
    reports = {line.split("'")[1]: line for line in python(code).splitlines() if line.startswith("the")}
    expected = {"raises": "no library", "exits": "SystemExit", "old": "upgrade the plugin", "typo": "familly"}
    expected |= {"new": "upgrade terrazzo", "hook": "ZeroDivisionError", "wrong": "not a Family"}
    assert reports.keys() == expected.keys()
    assert all(cause in reports[name] for name, cause in expected.items())


def test_without_the_cpu_plugin_kernels_are_interpreted_but_not_launched(python):
    code = """
    attempt(lambda: filled(1))
    knobs.runtime.interpret = True
    print(filled(2), terrazzo.driver.active.utils.get_device_properties(0)["multiprocessor_count"])
    print("terrazzo_cpu" in sys.modules, "llvmlite" in sys.modules)
    """
    lines = python(ATTEMPT + code, TERRAZZO_DISABLE_PLUGINS="cpu,nvidia,amd").splitlines()
    assert "the plugin 'cpu' is switched off" in lines[0] and lines[1:] == ["True 1", "False False"]


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("sm_90a", "terrazzo-nvidia"), ("90", "terrazzo-nvidia"), ("gfx942", "terrazzo-amd")],
)
def test_an_architecture_with_no_plugin_names_the_one_to_install(name, distribution):
    with pytest.raises(RuntimeError, match=f"install {distribution}"):
        Registry().parse_architecture(name)


def test_a_driver_that_says_nothing_of_warps_has_tritons_members():
    torch = pytest.importorskip("torch")

    class Plain(Driver):
        is_active = get_current_target = load = None

    assert Plain().get_device_properties(0) == {"multiprocessor_count": 1}
    facts = Plain().utils.get_device_properties(0)
    assert facts.keys() == {"multiprocessor_count", "max_shared_mem", "max_num_regs", "warpSize"}
    assert (Plain().get_active_torch_device(), Plain().get_device_interface()) == (
        torch.device("cpu"),
        torch.cpu,
    )
