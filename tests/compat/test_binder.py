"""Libraries take a launch's steps one at a time, from the five items of `device_caches`."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.compat._runtime import get_cache_key, native_specialize_impl
from terrazzo.runtime.compile.preload import serialize
from terrazzo.runtime.device_caches import compute_cache_key


@pytest.fixture
def fill(monkeypatch):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "0")

    @terrazzo.jit(do_not_specialize=["value"])
    def fill(x, n, value, BLOCK: tl.constexpr = 32):
        i = tl.arange(0, BLOCK)
        tl.store(x + i, value, i < n)

    return fill


def key_of(kernel, *args, **kwargs):
    _, keys, _, _, binder = kernel.device_caches[0]
    implied = {"debug": False, "instrumentation_mode": "", "fpsan_homomorphic_casts": False}
    _, kinds, options = binder(*args, **kwargs, **implied)
    return compute_cache_key(keys, kinds, options)


def test_the_binder_names_and_specialises_arguments(fill):
    x = np.zeros(32, np.float32)
    _, _, target, backend, binder = fill.device_caches[0]
    assert target == backend.target == terrazzo.driver.active.get_current_target()
    bound, kinds, options = binder(x, 17, value=16, num_warps=2)
    assert bound == {"x": x, "n": 17, "value": 16, "BLOCK": 32} and options == {"num_warps": 2}
    assert kinds == [("*fp32", "D"), ("i32", ""), ("i32", None), ("constexpr", 32)]


def test_keys_are_those_of_launches(fill):
    x, kernels = np.zeros(33, np.float32), fill.device_caches[0][0]
    for args, options in [((x, 16, 1), {}), ((x[1:], 1, 2), {}), ((x, 16, 1), {"num_warps": 2})]:
        key = key_of(fill, *args, **options)
        assert key not in kernels
        assert fill[(1,)](*args, **options) is kernels[key]
    assert key_of(fill, x, 32, 5) in kernels


@pytest.mark.parametrize("way", ["compile", "_do_compile", "preload"])
def test_a_kernel_that_is_compiled_ahead_needs_no_compiling_at_launch(fill, way):
    x = np.zeros(32, np.float32)
    kernels, keys, target, backend, binder = fill.device_caches[0]
    bound, kinds, options = binder(x, n=3, value=7)
    key = compute_cache_key(keys, kinds, options)
    parsed, signature, constants, attrs = fill._pack_args(
        backend, {"n": 3, "value": 7}, bound, kinds, options
    )
    if way == "compile":
        src = fill.ASTSource(fill, signature, constants, attrs)
        ahead = kernels[key] = fill.compile(src, target=target, options=vars(parsed))
    elif way == "_do_compile":
        ahead = fill._do_compile(key, signature, 0, constants, parsed, attrs, warmup=True)
    else:
        ahead = fill.preload(serialize(fill._fn_name, signature, constants, attrs, options, key, target))
    assert fill[(1,)](x, n=3, value=7) is ahead
    assert x.tolist() == [7] * 3 + [0] * 29


def test_a_torch_device_stands_for_its_index(fill):
    torch = pytest.importorskip("torch")
    assert fill.device_caches[torch.device("cpu")] is fill.device_caches[0]
    assert fill.device_caches[torch.device("cuda", 1)] is fill.device_caches[1]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (1, ("constexpr", 1)),
        (2**31, ("i64", "D")),
        (True, ("u1", None)),
        (0.5, ("fp32", None)),
        ((3, None), (("i32", "constexpr"), ("", None))),
        (np.zeros(8, np.float16)[1:], ("*fp16", "")),
    ],
)
def test_one_argument_is_specialised_as_triton_spells_it(argument, expected):
    assert native_specialize_impl(None, argument, False, True, True) == expected


def test_the_cache_key_follows_what_decides_the_code(fill):
    backend = fill.device_caches[0][3]

    def key(block=32, **options):
        src = fill.ASTSource(fill, {"x": "*fp32", "n": "i32", "value": "i32"}, {"BLOCK": block})
        return get_cache_key(src, backend, backend.parse_options(options), {})

    assert key() == key() and len({key(), key(block=16), key(debug=True)}) == 3


@pytest.mark.parametrize("form", ["all", "no constexprs", "no constants", "addresses"])
def test_the_launcher_is_called_directly(monkeypatch, form):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "0")

    @terrazzo.jit
    def total(out, unused, one, pair, N: tl.constexpr):
        tl.store(out + tl.arange(0, N), one + pair[0] + tl.load(pair[1]))

    out, x, y = np.zeros(2, np.int32), np.int32([10]), np.int32([20])
    kernel = total[(1,)](out, None, 1, (5, x), 2)
    args = {
        "all": (out, None, 1, (7, y), 2),
        "no constexprs": (out, None, 1, (7, y)),
        "no constants": (out, (7, y)),
        "addresses": (out.ctypes.data, None, 1, (7, y.ctypes.data), 2),
    }[form]
    kernel.run(1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None, *args)
    assert out.tolist() == [28, 28]
