import copy
import dataclasses
import enum
import gc
import json
import pickle
import types
import weakref

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs
from terrazzo.errors import DeviceAssertionError
from terrazzo.interpreter import OutOfBoundsError
from terrazzo.runtime.arguments.constants import constant_key

SCALE = tl.constexpr(2)


@terrazzo.jit
def scaled(x):
    return x * SCALE


@terrazzo.jit
def put(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@terrazzo.jit
def apply(out, x, FUNCTION: tl.constexpr, TYPES: tl.constexpr):
    tl.store(out, FUNCTION(x.to(TYPES[0])))


def aligned(count, dtype=np.int32):
    array = np.zeros(count + 16, dtype)
    return array[-array.ctypes.data % 16 // array.itemsize :][:count]


@pytest.mark.parametrize(
    ("exempt", "variants"),
    [({}, 4), ({"do_not_specialize": ["n", 0]}, 1), ({"do_not_specialize_on_alignment": ["n", "out"]}, 2)],
)
def test_kernels_are_specialised_on_one_and_on_alignment(compiled, exempt, variants):
    @terrazzo.jit(**exempt)
    def kernel(out, n):
        tl.store(out, n)

    memory = aligned(8)
    for offset, n in [(0, 1), (0, 2), (4, 3), (0, 16), (4, 32), (1, 48), (2, 0)]:
        kernel[(1,)](memory[offset:], n)
        assert memory[offset] == n
    assert len(compiled) == len(kernel.device_caches[0][0]) == variants
    assert kernel.device_caches["cpu"] is kernel.device_caches[0]


def test_a_constexpr_cannot_be_exempt_from_specialisation(mode):
    @terrazzo.jit(do_not_specialize=["N"])
    def kernel(N: tl.constexpr):
        pass

    with pytest.raises(terrazzo.CompilationError, match=r"(?s)test_jit\.py.*N marked as constexpr"):
        kernel[(1,)](5)


def test_constants_that_compare_equal_have_their_own_kernels(mode):
    @terrazzo.jit
    def kernel(out, VALUE: tl.constexpr):
        tl.store(out, tl.full((), 7, tl.int32) * VALUE[0] + 16777217)
        tl.store(out + 1, VALUE[1])

    out = np.zeros(2)
    for value, expected in [((2, 0.0), 16777231), ((2.0, 0.0), 16777230), ((2, -0.0), 16777231)]:
        kernel[(1,)](out, value)
        assert out[0] == expected and np.signbit(out[1]) == np.signbit(value[1])


def test_keys_of_constants_rest_on_content():
    class Plain:
        def __init__(self, size):
            self.size, self.me = size, self

    @dataclasses.dataclass
    class Hidden:
        size: int = dataclasses.field(repr=False)

    Colour = enum.IntEnum("Colour", "RED GREEN")

    def values():
        return [
            *[
                1,
                True,
                1.0,
                "1",
                (1,),
                [1],
                {1: 2},
                {1: 3},
                None,
                float("nan"),
                tl.int32,
                "int32",
                tl.exp,
                tl.log,
            ],
            *[Plain(1), Plain(2), Hidden(1), Hidden(2), Colour.RED, Colour.GREEN, np.int8(1), scaled, put],
            *[type("Sizes", (), {"BLOCK": block}) for block in (1, 2)],
            *map(lambda step: lambda x: x + step, (1, 2)),
        ]

    first, second = values(), values()
    assert list(map(constant_key, first)) == list(map(constant_key, second))
    assert len(set(map(constant_key, first))) == len(first)


def test_torchs_types_are_different_constants():
    torch = pytest.importorskip("torch")

    @terrazzo.jit
    def width(out, TYPE: tl.constexpr):
        tl.store(out, TYPE.itemsize)

    for dtype, size in ((torch.float16, 2), (torch.float32, 4)):
        width[(1,)](out := np.zeros(1), dtype)
        assert out[0] == size


def holding(holder, value):
    holder.SIZES = (value,)
    return holder


def reading(code, value):
    exec(code, names := {"__name__": "settings", "VALUE": (value,)})
    return names["result"]


@pytest.mark.parametrize(
    "make",
    [
        lambda value: type("Class", (), {"SIZES": (value,)}),
        lambda value: type("Instance", (), {"SIZES": [value]})(),
        lambda value: type("Property", (), {"SIZES": property(lambda _: (value,))})(),
        lambda value: holding(type("Slot", (), {"__slots__": "SIZES"})(), value),
        lambda value: holding(type("Dict", (dict,), {})(), value),
        lambda value: holding(types.ModuleType("settings"), value),
    ],
)
def test_all_that_a_kernel_reads_through_a_constant_is_in_its_key(make):
    @terrazzo.jit
    def first(out, SETTINGS: tl.constexpr):
        tl.store(out, SETTINGS.SIZES[0])

    for value in (2, 3):
        first[(1,)](out := np.zeros(1), make(value))
        assert out[0] == value


@pytest.mark.parametrize(
    "code",
    [
        "def result(*, sizes=VALUE): return sizes",
        "def result(): return [VALUE for _ in 'a']",
        "def helper(): return VALUE or result()\ndef result(): return helper()",
        "class result:\n SIZES = VALUE\nresult.ALL = {result}",
        "import threading\nclass result: LOCKS, SIZES = [threading.Lock()], VALUE",
        "import enum\nclass E(enum.Enum):\n A = 1\n def sizes(self): return VALUE\nresult = E.A",
    ],
)
def test_the_key_of_a_constant_follows_the_code_behind_it(code):
    first, same, other = (constant_key(reading(code, value)) for value in (2, 2, 3))
    assert first == same != other


def test_a_changed_global_is_an_error_and_does_not_poison_the_cache(mode, monkeypatch):
    def make():
        @terrazzo.jit
        def kernel(out, x):
            tl.store(out, x * SCALE)

        return kernel

    out, kernel = np.zeros(1), make()
    kernel[(1,)](out, 3)
    apply[(1,)](out, 3, scaled, (tl.int32,))
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCALE", tl.constexpr(2.0))
        for x in (3, 2.5):
            with pytest.raises(RuntimeError, match="Global variable SCALE has changed"):
                kernel[(1,)](out, x)
        with pytest.raises(RuntimeError, match="Global variable SCALE has changed"):
            apply[(1,)](out, 3, scaled, (tl.int32,))
    make()[(1,)](out, 2.5)
    assert out[0] == 5


def test_editing_the_source_takes_effect(mode, add):
    x = np.zeros(3)
    add[(1,)](x, x, 3)
    add._unsafe_update_src(add.src.replace("+ 1", "+ 10"))
    add[(1,)](x, x, 3)
    assert x.tolist() == [11] * 3


def test_debug_comes_from_the_decorator_the_launch_or_the_knob(mode, monkeypatch):
    def body(n):
        tl.device_assert(n > 5, "too small")

    plain, checked = terrazzo.jit(body), terrazzo.jit(debug=True)(body)
    plain[(1,)](2)
    with pytest.raises(DeviceAssertionError):
        checked[(1,)](2)
    with pytest.raises(DeviceAssertionError):
        plain[(1,)](2, debug=True)
    monkeypatch.setenv("TRITON_DEBUG", "1")
    with pytest.raises(DeviceAssertionError):
        plain[(1,)](2)


def test_the_interpreter_is_chosen_at_each_launch_and_knows_the_extents(add, compiled):
    memory = np.zeros(16)
    assert "obj" in add[(1,)](memory[:4], memory[:4], 5).asm
    knobs.runtime.interpret = True
    assert list(add[(1,)](memory[:5], memory[:5], 5).asm) == ["ttir"]
    with pytest.raises(OutOfBoundsError):
        add[(1,)](memory[:4], memory[:4], 5)
    assert compiled == ["add"] and memory[:6].tolist() == [2] * 5 + [0]


def test_options_that_the_target_ignores_share_a_binary(add, compiled):
    x = np.zeros(4)
    kernels = [add[(1,)](x, x, 4, num_warps=warps, maxnreg=64) for warps in (1, 8)]
    assert [kernel.metadata.num_warps for kernel in kernels] == [1, 8] and len(compiled) == 1
    assert add[(1,)](x, x, 4, enable_fp_fusion=False).hash != kernels[0].hash
    knobs.language.default_fp_fusion = False
    assert not add[(1,)](x, x, 4, num_warps=1, maxnreg=64).metadata.enable_fp_fusion


def test_warmup_compiles_what_the_launch_needs(add, compiled):
    kernel = add.warmup(np.dtype("int32"), terrazzo.MockTensor(tl.int32), 5, grid=(1,))
    x = aligned(5)
    assert add[(1,)](x, x, 5) is kernel and len(compiled) == 1 and x.tolist() == [1] * 5


@pytest.mark.parametrize("name", ["size_{}", 'a "b" %s/../é\n{}', "x" * 400 + "{}"])
def test_repr_names_the_kernel(name):
    @terrazzo.jit(repr=lambda specialization: name.replace(".", "").format(specialization.constants["N"]))
    def kernel(out, N: tl.constexpr):
        tl.store(out, N)

    out = np.zeros(1)
    result = kernel[(1,)](out, 3)
    assert result.name == name.replace(".", "").format(3) and out[0] == 3 and result.metadata_group


def test_hooks_run_in_order_around_a_launch(mode):
    @terrazzo.jit(launch_metadata=lambda grid, metadata, args: {"work": grid[1] * args["n"]})
    def kernel(n):
        pass

    events = []
    kernel.add_pre_run_hook(lambda n: events.append(("pre-run", n)))
    for name in ("jit_cache", "jit_post_compile", "kernel_load_start", "kernel_load_end", "kernel_unload"):
        getattr(knobs.runtime, f"{name}_hook").add(lambda *_, name=name, **__: events.append(name))
    knobs.runtime.launch_enter_hook.add(lambda metadata: events.append(metadata.get()["name"]))
    knobs.runtime.launch_exit_hook.add(lambda metadata: events.append(metadata.get()["work"]))
    gc.collect()
    events.clear()
    kernel[(1, 2)](5)
    kernel[(1, 3)](7)
    kernel.device_caches.clear()
    load, unload = (
        (["kernel_load_start", "kernel_load_end"], ["kernel_unload"]) if mode == "cpu" else ([], [])
    )
    first = [("pre-run", 5), "jit_cache", "jit_post_compile", *load, "kernel", 10]
    assert events == [*first, ("pre-run", 7), "kernel", 21, *unload]


def test_the_cache_hook_can_skip_a_launch(add, compiled):
    x = np.zeros(4)
    knobs.runtime.jit_cache_hook = lambda **_: True
    assert add[(1,)](x, x, 4) is None and not compiled and not x.any()


def test_the_cache_hook_is_told_where_a_generated_kernel_was_published():
    @terrazzo.jit
    def generated():
        pass

    generated.fn.__module__, generated.fn.__qualname__, seen = "library", "published", []
    knobs.runtime.jit_cache_hook = lambda fn, **_: seen.append((fn.module, fn.name)) or True
    generated[(1,)]()
    assert seen == [("library", "published")]


def specialization_data(launch):
    with knobs.runtime.scope():
        found = []
        knobs.runtime.jit_cache_hook = lambda compile, **_: (
            found.append(compile["specialization_data"]) or True
        )
        launch()
    return found[0]


def test_preload_makes_the_kernel_that_the_launch_would(mode):
    out = np.zeros(1, np.float32)
    arguments = (out, 3, scaled, (tl.float16, [tl.pointer_type(tl.int8)], float("inf")))
    kernel = apply.preload(specialization_data(lambda: apply[(1,)](*arguments, num_warps=2, debug=True)))
    assert apply[(1,)](*arguments, debug=True, num_warps=2) is kernel and out[0] == 6


def test_version_1_of_specialization_data_stays_readable():
    target = vars(terrazzo.driver.active.get_current_target())
    data = {"version": 1, "name": f"{__name__}.put", "signature": {"out": "*i32", "VALUE": "constexpr"}}
    data |= {"constant_keys": [[1]], "constant_vals": [9], "options": {}, "target": target}
    data |= {"attrs_keys": [[0]], "attrs_vals": [[["tt.divisibility", 16]]]}
    assert put.preload(json.dumps(data)) is put[(1,)](aligned(1), 9)
    for change, message in [
        ({"version": 2}, "version 2"),
        ({"name": "other"}, "is for other"),
        ({"target": target | {"arch": "other"}}, "is for {'backend'"),
        ({"constant_vals": []}, "damaged"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            put.preload(json.dumps(data | change))


def test_functions_pickle_by_name_and_copy_as_themselves(python, add):
    assert copy.deepcopy(add) is add
    with pytest.raises(pickle.PicklingError, match="top level"):
        pickle.dumps(add)
    assert python("import pickle; filled(2); print(pickle.loads(pickle.dumps(fill)) is fill)") == "True"


def test_launches_keep_neither_arguments_nor_dropped_kernels_alive(mode):
    @terrazzo.jit
    def kernel(out):
        tl.store(out, 1)

    out = np.zeros(1)
    references = [weakref.ref(item) for item in (out, kernel[(1,)](out), kernel)]
    del out
    assert references[0]() is None
    del kernel
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_sizes():
    assert [terrazzo.next_power_of_2(n) for n in (0, 1, 2, 3, 1024, np.int32(1025))] == [
        0,
        1,
        2,
        4,
        1024,
        2048,
    ]
    assert [terrazzo.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]


FACTOR = 2


class Mode(enum.Enum):
    PLAIN, SCALED = range(2)

    @property
    def factor(self):
        return FACTOR if self is Mode.SCALED else 1


def test_an_enum_is_keyed_anew_when_what_its_methods_read_changes(monkeypatch):
    @terrazzo.jit
    def kernel(out, MODE: tl.constexpr):
        tl.store(out, MODE.factor)

    def launch(mode):
        kernel[(1,)](out := np.zeros(1, np.int32), mode)
        return out.item()

    assert [launch(mode) for mode in (*Mode, *Mode)] == [1, 2, 1, 2]
    before = constant_key(Mode.SCALED)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert constant_key(Mode.SCALED) == constant_key(Mode.SCALED, met=[]) != before
    assert launch(Mode.SCALED) == 3
