"""A compiled kernel and a bundle do what `@jit` does with the same arguments, or refuse them."""

import collections
import dataclasses
import enum
import functools
import logging
import pickle
import types

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import aot
from terrazzo.runtime.relaunch.frozen import fingerprint
from terrazzo.tools.tensor_descriptor import TensorDescriptor

Old, New = collections.namedtuple("P", "scale shift"), collections.namedtuple("P", "shift scale")


@pytest.fixture(params=["compiled", "bundled"])
def ship(request, tmp_path):
    """`ship(fn, *args)`: a launcher of what `fn` compiles to for `(out, *args)`, which returns `out[0]`."""

    def ship(fn, *args, **kwargs):
        kernel = fn.warmup(np.float64, *args, grid=(1,), **kwargs)
        if request.param == "bundled":
            aot.save(tmp_path / "k.tzb", [kernel])
            (kernel,) = aot.load(tmp_path / "k.tzb").values()
        return launcher(kernel)

    return ship


def launcher(kernel):
    def launch(*args, **kwargs):
        spare = np.zeros(3)
        out = spare[spare.ctypes.data % 16 // 8 :]
        kernel[lambda meta: (1,)](out, *args, **kwargs)
        return out[0]

    return launch


def refuses(launch, *args, match=None, **kwargs):
    with pytest.raises((ValueError, TypeError), match=match):
        launch(*args, **kwargs)


@terrazzo.jit
def digits(out, a, B: tl.constexpr, c=3, *, d=4, stream=5):
    tl.store(out, (((a * 10 + B) * 10 + c) * 10 + d) * 10 + stream)


def test_keywords_and_defaults(ship):
    launch = ship(digits, 9, 2)
    assert launch(9, 2) == 92345 and launch(7, B=2, d=8) == 72385 and launch(stream=6, c=7, a=8) == 82746
    refuses(launch, 9, 7, match="'B'")  # and not c=7
    refuses(launch, 9, 2, a=9)
    refuses(launch, B=2, match="'a' is missing")
    refuses(launch, 9, 2, e=1, match="'e' is no parameter")
    refuses(ship(digits, 9, 2, 1), 9, 2, match="'c'")  # it was compiled for 1, and the default is 3


def test_options(ship):
    launch = ship(digits, 9, 2, enable_fp_fusion=False)
    assert launch(9, 2, enable_fp_fusion=False, debug=None, num_warps=16) == 92345
    refuses(launch, 9, 2, enable_fp_fusion=True, match="enable_fp_fusion=False")
    refuses(launch, 9, 2, debug=True, match="debug=False")


@terrazzo.jit
def ignore(out, VALUE: tl.constexpr):
    tl.store(out, 1)


def enumeration(value):
    return enum.Enum("Mode", {"FAST": value}).FAST


def closure(value):
    factor = tl.constexpr(value)

    @terrazzo.jit
    def inner(x):
        return x * factor

    @terrazzo.jit
    def outer(x):
        return inner(x)

    return outer


def class_with(value):
    class Settings:
        SIZE = value

    return Settings


@dataclasses.dataclass
class Config:
    size: int


def tuple_with_method(value):
    class Shape(collections.namedtuple("Shape", "size")):
        def padded(self):
            return self.size + value

    return Shape(4)


@pytest.mark.parametrize(
    ("make", "others"),
    [
        (lambda: 2, [2.0, 3, "2", None, (2,)]),
        (lambda: 1, [True, 1.0]),
        (lambda: 0.0, [-0.0, 0, False]),
        (lambda: float("nan"), [0.0]),
        (lambda: None, [0, np.zeros(1)]),
        (lambda: tl.float32, [tl.int32, "fp32"]),
        (lambda: (1, (2, 3)), [(1, 2, 3), (1, (2, 3.0)), (1, (2,))]),
        (lambda: (Old(2, 3),), [(New(2, 3),)]),
        (lambda: enumeration(1), [enumeration(2), 1]),
        (lambda: closure(2), [closure(3)]),
        (lambda: lambda x: x + 1, [lambda x: x + 2, lambda x: x - 1]),
        (lambda: tl.exp, [tl.log, tl.extra.libdevice.exp]),
        (lambda: class_with(1), [class_with(2)]),
        (lambda: Config(1), [Config(2), Config(1.0)]),
        (lambda: {"a": [1]}, [{"a": [2]}, {"b": [1]}]),
        (lambda: types.SimpleNamespace(f=closure(1)), [types.SimpleNamespace(f=closure(2))]),
        (lambda: tuple_with_method(1), [tuple_with_method(2)]),
    ],
)
def test_a_constexpr_is_known_by_its_type_and_content(ship, make, others):
    launch = ship(ignore, make())
    assert launch(make()) == launch(tl.constexpr(make())) == launch() == 1
    for other in others:
        refuses(launch, other, match="'VALUE")


def test_plain_python_is_known_by_what_it_reads_and_not_by_a_librarys_state():
    def lookup(numbers):
        table, log = np.array(numbers), logging.getLogger("lookup")
        return functools.cache(lambda at: log.debug("read") or int(table[at]))

    before = fingerprint(lookup([1, 2]))
    logging.getLogger("lookup.another")
    assert fingerprint(lookup([1, 2])) == before != fingerprint(lookup([1, 3]))


def test_a_constant_that_changes_after_compilation(tmp_path):
    @terrazzo.jit
    def size_of(out, CONFIG: tl.constexpr):
        tl.store(out, CONFIG.size)

    config = Config(1)
    kernel = size_of.warmup(np.float64, config, grid=(1,))
    config.size = 2
    aot.save(tmp_path / "k.tzb", [kernel])
    for launch in map(launcher, [kernel, aot.load(tmp_path / "k.tzb")["size_of"]]):
        refuses(launch, config, match="'CONFIG'")
        assert launch(Config(1)) == 1


def test_a_function_is_recognised_in_another_process_and_folder(tmp_path, write, python):
    source = """
        import sys, numpy as np, terrazzo, terrazzo.language as tl
        import settings
        @terrazzo.jit
        def shift(x):
            return x + settings.AMOUNT
        @terrazzo.jit
        def apply(out, FN: tl.constexpr):
            tl.store(out, FN(1))
        out = np.zeros(1, np.int32)
    """
    write("a/settings.py", "import terrazzo.language as tl\nAMOUNT = tl.constexpr(2)")
    write("b/settings.py", "import terrazzo.language as tl\nAMOUNT, UNUSED = tl.constexpr(2), 0")
    python(write("a/save.py", source + "    terrazzo.aot.save('k.tzb', [apply[(1,)](out, shift)])"))
    use = """
        launch = terrazzo.aot.load("k.tzb")["apply"][(1,)]
        launch(out, shift)
        print(out)
        settings.AMOUNT = tl.constexpr(3)
        launch(out, shift)
    """
    done = python(write("b/use.py", source.replace("AMOUNT", "AMOUNT  # moved") + use), status=1)
    assert done.stdout == "[3]\n" and "'FN' is another shift" in done.stderr


@terrazzo.jit
def put(out, value):
    tl.store(out, value)


@terrazzo.jit
def put_int(out, value: int):
    tl.store(out, value)


@terrazzo.jit
def put_narrow(out, value: tl.int8):
    tl.store(out, value)


@pytest.mark.parametrize(
    ("fn", "compiled", "fitting", "others"),
    [
        (put, 3, [-(2**31), np.int64(7), 1], [2**31, -(2**31) - 1, 2.0, None, np.zeros(1, np.int32)]),
        (put, 1, [np.int8(1), enum.IntEnum("One", "ONE").ONE], [2, True, 1.0]),
        (put, 2**40 + 1, [5, -(2**50)], [2**63]),
        (put, 2**63 + 1, [2**63 + 2**20], [-1]),
        (put, 0.5, [0.1, 3, np.float64(0.1), 1e300], [2**24 + 1, None]),
        (put, True, [False, np.True_], [2, 0.5]),
        (put_int, 3, [1, -5], [2**31]),
        (put_narrow, 3, [255, 1], [256]),
    ],
)
def test_a_number_keeps_the_value_that_jit_gives_it(ship, fn, compiled, fitting, others):
    launch = ship(fn, compiled)
    assert [*map(launch, fitting)] == [*map(launcher(fn), fitting)]
    for other in others:
        refuses(launch, other, match="'value'")


@terrazzo.jit
def first(out, x):
    tl.store(out, tl.load(x))


@pytest.mark.parametrize("other", [np.zeros(4, np.int32), np.zeros(4, np.uint32), None, 4096])
def test_a_pointer_takes_only_a_tensor_of_its_type(ship, other):
    refuses(ship(first, np.float32), other, match="'x'")


@terrazzo.jit
def affine(out, nest, last=Old(2.0, 3.0)):  # noqa: B008
    tl.store(out, nest[0] * nest[1].scale + nest[1].shift + 100 * last.scale)


def test_tuples(ship):
    launch = ship(affine, (10, Old(2.0, 3.0)))
    assert launch((10, Old(4.0, 5.0))) == 245
    for other in [
        (10, New(4.0, 5.0)),
        (10, Old(4.0, 5.0), 0),
        (10, (4.0, 5.0, 6.0)),
        (10,),
        [10, Old(4.0, 5.0)],
    ]:
        refuses(launch, other, match="'nest")
    refuses(ship(affine, (10, Old(2.0, 3.0)), New(2.0, 3.0)), (10, Old(4.0, 5.0)), match="'last'")


def test_a_bundle_chooses_among_orders_of_fields(tmp_path):
    kernels = [affine.warmup(np.float64, (10, kind(2.0, 3.0)), grid=(1,)) for kind in (Old, New)]
    aot.save(tmp_path / "k.tzb", kernels)
    launch = launcher(aot.load(tmp_path / "k.tzb")["affine"])
    assert launch((10, Old(scale=4.0, shift=5.0))) == launch((10, New(scale=4.0, shift=5.0))) == 245
    refuses(launch, (10, (4.0, 5.0)), match=r"pass nest\[1\] as a named tuple")


@terrazzo.jit
def ends(out, *terms):
    tl.store(out, terms[0] - terms[-1])


def test_variadic_arguments(ship):
    launch = ship(ends, 2, 3)
    assert launch(9, 5) == 4
    refuses(launch, 9, 5, 2, match="a tuple of 2")


def test_the_short_forms_of_a_compiled_kernel():
    @terrazzo.jit
    def offset(out, SIZE: tl.constexpr, x, by=0):
        tl.store(out, tl.load(x) + SIZE + by)

    assert launcher(offset.warmup(np.float64, 4, np.float64, grid=(1,)))(np.ones(4), 16) == 21
    assert launcher(ends.warmup(np.float64, 2, 3, grid=(1,)))((9, 5)) == 4


def test_a_pickled_kernel_is_as_strict():
    kernel = pickle.loads(pickle.dumps(digits.warmup(np.float64, 9, 2, grid=(1,))))
    assert launcher(kernel)(8, d=7) == 82375
    refuses(launcher(kernel), 8, 2.0, match="'B'")


@terrazzo.jit
def corner(out, tiles):
    tl.store(out, tl.sum(tiles.load([0, 0]).to(tl.float32)))


def test_descriptors(ship):
    x = np.ones((8, 16), np.float32)
    launch = ship(corner, TensorDescriptor.from_tensor(x, [16, 16]))
    assert launch(TensorDescriptor.from_tensor(x[::-1], [16, 16])) == 128
    assert np.isnan(launch(TensorDescriptor.from_tensor(x, [16, 16], padding="nan")))
    refuses(launch, TensorDescriptor.from_tensor(x, [8, 16]), match="'tiles'")
    refuses(launch, TensorDescriptor.from_tensor(x.view(np.int32), [16, 16]), match="'tiles'")


@pytest.mark.needs("ptxas")
def test_a_descriptor_that_the_copy_engine_cannot_take_has_its_own_variant(simulate, tmp_path):
    pytest.importorskip("terrazzo_nvidia")
    simulate("sm90")
    x = np.ones((8, 16), ml_dtypes.float8_e5m2)
    plain, padded = (TensorDescriptor.from_tensor(x, [16, 16], padding) for padding in ("zero", "nan"))
    kernels = [corner.warmup(np.float64, tiles, grid=(1,)) for tiles in (padded, plain)]
    refuses(launcher(kernels[1]), padded, match="'tiles'.*copy engine")
    aot.save(tmp_path / "k.tzb", kernels)
    launch = launcher(aot.load(tmp_path / "k.tzb")["corner"])
    assert launch(plain) == 128 and np.isnan(launch(padded))
