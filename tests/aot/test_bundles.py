"""Bundles: what they choose, what they refuse, and that they need neither source nor compiler."""

import collections
import enum
import gzip
import hashlib
import json
import pickle

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import aot
from terrazzo.errors import DeviceAssertionError, TargetError
from terrazzo.host.systems import system
from terrazzo_cpu.export import CPUExporter

FOREIGN = "armv8-a" if system.machine == "x86_64" else "x86-64-v2"


@terrazzo.jit
def scale(x, out, n, factor=2.0, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


def aligned(count, dtype=np.float32, offset=0):
    """0, 1, 2, ..., starting `offset` elements after a multiple of 64 bytes."""
    spare = np.zeros(count + 64 + offset, dtype)
    array = spare[-spare.ctypes.data % 64 // spare.itemsize + offset :][:count]
    array[:] = range(count)
    return array


def build(kernel, *entries, arch=None, **constants):
    """An entry is a type, or a type and what divides the value."""
    names = [name for name in kernel.arg_names if name not in constants]
    pairs = {name: entry.partition(":") for name, entry in zip(names, entries, strict=False)}
    attrs = {name: [["tt.divisibility", int(pair[2])]] for name, pair in pairs.items() if pair[2]}
    source = terrazzo.ASTSource(kernel, {name: pair[0] for name, pair in pairs.items()}, constants, attrs)
    return terrazzo.compile(source, options={"arch": arch})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernels.tzb"


@pytest.fixture
def bundled(path):
    def bundled(*kernels):
        aot.save(path, kernels)
        return aot.load(path)[kernels[0].name]

    return bundled


@pytest.fixture
def launched():
    """The binary of each launch."""
    binaries = []
    with terrazzo.knobs.runtime.scope():
        terrazzo.knobs.runtime.launch_enter_hook.add(lambda facts: binaries.append(facts.get()["function"]))
        yield binaries


def test_another_process_needs_no_source_and_no_compiler(path, python, write, tmp_path):
    aot.save(path, [scale.warmup(np.float32, np.float32, 100, grid=(1,))])
    program = """
        import sys, numpy as np, terrazzo
        x, out = np.arange(100, dtype=np.float32), np.zeros(100, np.float32)
        terrazzo.aot.load("kernels.tzb")["scale"][lambda meta: (-(-100 // meta["BLOCK"]),)](x, out, 100, 3.0)
        assert (out == 3 * x).all()
        assert not {"terrazzo.frontend", "terrazzo.passes", "terrazzo_cpu.lowering"} & sys.modules.keys()
    """
    python(write("main.py", program), PATH="", TERRAZZO_CACHE_DIR=tmp_path / "empty")


def test_the_most_specialised_variant_that_fits_is_chosen(bundled, launched):
    kernel = bundled(
        build(scale, "*fp32", "*fp32", "i64", "fp32"),
        build(scale, "*fp32:64", "*fp32", "i32:8", "fp32"),
        build(scale, "*fp32", "*fp32", "i32", "fp32"),
        build(scale, "*fp64", "*fp64", "i32", "fp32"),
    )
    cases = [(aligned(40), 40), (aligned(40, offset=4), 40), (aligned(40), 39), (aligned(40, np.float64), 40)]
    for x, n in [*cases, (aligned(48), 2**31), cases[0]]:
        out = np.zeros_like(x)
        kernel[(3,)](x, out, n)
        np.testing.assert_array_equal(out, np.where(np.arange(x.size) < n, 2 * x, 0))
    assert [launched.index(each) for each in launched] == [0, 1, 1, 3, 4, 0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"x": aligned(8, np.float64)}, "'x' is *fp64, not *fp32"),
        ({"x": aligned(8, np.int32)}, "'x' is *i32, not *fp32"),
        ({"x": aligned(8, offset=4)}, "'x' is not aligned to 32 bytes"),
        ({"x": 4096}, "'x' is 4096, not a tensor of fp32"),
        ({"x": None}, "'x' is None, not a tensor"),
        ({"x": [1.0]}, "'x' is not *fp32"),
        ({"n": 12}, "'n' is not a multiple of 8"),
        ({"n": 8.0}, "'n' is not i32"),
        ({"n": 2**31}, "'n' is 2147483648, which i32 cannot hold"),
        ({"n": aligned(1, np.int32)}, "'n' is a tensor, not i32"),
        ({"factor": 3.0}, "'factor' is 3.0, not the constant 2.0"),
        ({"factor": 2}, "'factor' is 2, not the constant 2.0"),
        ({"BLOCK": 32}, "'BLOCK' is 32, not the constant 16"),
        ({"num_wraps": 8}, "'num_wraps' is no parameter"),
        ({"enable_fp_fusion": False}, "compiled with enable_fp_fusion=True, not False"),
    ],
)
def test_arguments_are_held_to_what_was_assumed(bundled, change, reason):
    kernel, out = bundled(build(scale, "*fp32:32", "*fp32", "i32:8")), np.zeros(8, np.float32)
    good = {"x": aligned(8), "out": out, "n": 8}
    kernel[(1,)](**good)
    out[:] = -1
    with pytest.raises(ValueError, match="the arguments fit no scale") as caught:
        kernel[(1,)](**good | change)
    assert reason in str(caught.value) and (out == -1).all()


def test_other_mistakes_of_a_launch(bundled, path):
    kernel, x = bundled(build(scale, "*fp32", "*fp32", "i32")), aligned(8)
    with pytest.raises(ValueError, match="'n' is missing"):
        kernel[(1,)](x, x)
    with pytest.raises(ValueError, match="too many"):
        kernel[(1,)](x, x, 8, 2.0, 16, 0)
    with pytest.raises(ValueError, match="read-only"):
        kernel[(1,)](x, np.broadcast_to(x, 8), 8)
    with pytest.raises(KeyError, match="it has scale"):
        aot.load(path)["sclae"]
    with pytest.raises(TypeError, match="warmup"):
        aot.save(path, [scale])


@terrazzo.jit
def negate(value):
    return -value


@terrazzo.jit
def square(value):
    return value * value


class Sign(enum.Enum):
    KEEP = 1
    FLIP = -1


Pair = collections.namedtuple("Pair", "source count")


@terrazzo.jit
def apply(FN: tl.constexpr, pair, out, bias, KIND: tl.constexpr, LOW: tl.constexpr, TAG: tl.constexpr):
    i = tl.arange(0, 8)
    value = FN(tl.load(pair.source + i, i < pair.count, other=LOW).to(KIND))
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + i, value)


def test_constants_of_every_kind_choose_a_variant(bundled):
    x, out, rest = aligned(8), aligned(8), (tl.float32, float("-inf"), (Sign.KEEP, "a"))
    variants = [(negate, None), (square, None), (square, x)]
    kernel = bundled(*[apply.warmup(fn, Pair(x, 7), out, bias, *rest, grid=(1,)) for fn, bias in variants])
    loaded = np.array([*x[:7], -np.inf])
    kernel[(1,)](negate, Pair(x, 7), out, None, *rest)
    np.testing.assert_array_equal(out, -loaded)
    kernel[(1,)]((x, 7), out, aligned(9)[4:], FN=square)
    np.testing.assert_array_equal(out, loaded**2 + 4)
    with pytest.raises(TypeError, match="pass FN"):
        kernel[(1,)]((x, 7), out, None)
    with pytest.raises(ValueError, match=r"not the constant \(Sign.KEEP, 'a'\)"):
        kernel[(1,)]((x, 7), out, None, FN=negate, TAG=(Sign.FLIP, "a"))


def test_functions_of_one_name_are_told_apart_by_their_code(bundled, path):
    def multiplier(factor):
        @terrazzo.jit
        def times(value):
            return value * factor

        return times

    def forget_the_code(kernels):
        for each in kernels:
            del each["parameters"][0]["form"]["constant"]["comparable"]

    x, out, rest = aligned(8), aligned(8), (None, tl.float32, 0.0, "")
    two, three = multiplier(tl.constexpr(2)), multiplier(tl.constexpr(3))
    kernel = bundled(*[apply.warmup(fn, Pair(x, 7), x, *rest, grid=(1,)) for fn in (two, three)])
    for factor in 2, 3:
        kernel[(1,)](multiplier(tl.constexpr(factor)), (x, 7), out, *rest)
        assert out[5] == 5 * factor
    early = aot.load(rewritten(path.read_bytes(), forget_the_code))["apply"]
    with pytest.raises(TypeError, match="save it again"):
        early[(1,)](three, (x, 7), out, *rest)


def test_a_default_that_cannot_be_a_constant(bundled):
    @terrazzo.jit
    def put(out, VALUE: tl.constexpr = object()):  # noqa: B008
        tl.store(out, VALUE)

    kernel, out = bundled(build(put, "*i64", VALUE=3))[(1,)], np.zeros(1, np.int64)
    kernel(out, 3)
    assert out.tolist() == [3]
    with pytest.raises(ValueError, match="'VALUE' is <object>, not the constant 3"):
        kernel(out)


def test_the_longest_file_name(tmp_path):
    aot.save(path := tmp_path / ("k" * 255), [build(scale, "*fp32", "*fp32", "i32", "fp32", BLOCK=16)])
    assert list(aot.load(path)) == ["scale"] and list(tmp_path.iterdir()) == [path]


def test_an_integer_is_widened_before_it_is_made_a_float(bundled):
    kernel, out = bundled(*[build(put, "*i64", type) for type in ("fp32", "i64")]), np.zeros(1, np.int64)
    kernel[(1,)](out, 2**24 + 1)
    assert out[0] == 2**24 + 1


@terrazzo.jit
def put(out, value):
    tl.store(out, value)


@terrazzo.jit
def total(out, *terms):
    tl.store(out, terms[0] + terms[-1])


def test_a_variadic_kernel_before_and_after_pickling(bundled):
    out = aligned(1)
    kernel = bundled(total.warmup(out, 2, 3, grid=(1,)), total.warmup(out, 2.0, 3, 4, grid=(1,)))
    kernel[(1,)](out, 5, 6)
    assert out[0] == 11
    pickle.loads(pickle.dumps(kernel))[(1,)](out, 0.5, 5, 6)
    assert out[0] == 6.5


@terrazzo.jit
def mark(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), BLOCK)


@pytest.mark.skipif(system.machine != "x86_64", reason="it compares levels of x86-64")
def test_the_best_target_that_runs_here_is_chosen(bundled, monkeypatch):
    sizes = {"x86-64-v4": 4, "x86-64-v2": 2, "armv8-a": 8, "x86-64-v3": 3}
    kernel = bundled(*[build(mark, "*i32", arch=arch, BLOCK=size) for arch, size in sizes.items()])
    out = np.zeros(1, np.int32)
    kernel[lambda meta: (1,)](out)
    assert out[0] == sizes[terrazzo.driver.active.get_current_target().arch[: len("x86-64-v4")]]
    with pytest.raises(TypeError, match="pass BLOCK"):  # a fixed grid can suit only one of them
        kernel[(1,)](out)
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "x86-64-v2")
    kernel[lambda meta: (1,)](out)
    assert out[0] == 2


def test_a_bundle_for_another_target_is_refused(bundled):
    kernel = bundled(build(mark, "*i32", arch=FOREIGN, BLOCK=1))
    with pytest.raises(TargetError, match=f"for another target, {FOREIGN}, .* rebuild it with --arch"):
        kernel[(1,)](np.zeros(1, np.int32))


def test_a_failed_assertion_is_reported(bundled):
    @terrazzo.jit(debug=True)
    def positive(x):
        tl.device_assert(tl.load(x + tl.program_id(0)) < 2, "too large")

    with pytest.raises(DeviceAssertionError, match=r"program \(2, 0, 0\): too large"):
        bundled(positive.warmup(np.float32, grid=(1,)))[(3,)](aligned(3))


@pytest.mark.parametrize(("knob", "reason"), [("INTERPRET", "no binary"), ("CHECK", "checked mode")])
def test_kernels_for_debugging_are_not_shipped(knob, reason, path, monkeypatch):
    monkeypatch.setenv(f"TERRAZZO_{knob}", "1")
    kernel = mark.warmup(np.int32, 1, grid=(1,))
    with pytest.raises(TargetError, match=reason):
        aot.save(path, [kernel])
    with pytest.raises(TargetError, match=reason):
        aot.export_c(kernel, path.with_suffix(".h"))
    assert not list(path.parent.iterdir())


def test_appending_the_same_kernel_again_changes_nothing(path):
    first, second = build(mark, "*i32", BLOCK=1), build(scale, "*fp32", "*fp32", "i32")
    aot.save(path, [first, second])
    whole = path.read_bytes()
    path.unlink()
    for kernel in (first, second, first):
        aot.save(path, [kernel], append=True)
    assert path.read_bytes() == whole and list(aot.load(whole)) == ["mark", "scale"]


@pytest.fixture
def data(path):
    aot.save(path, [build(mark, "*i32", BLOCK=7)])
    return path.read_bytes()


def test_any_damage_is_noticed(data):
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    for damaged in [*flipped, *[data[:size] for size in range(len(data))], data + b"\n"]:
        with pytest.raises(aot.BundleError, match="damaged"):
            aot.load(damaged)


def test_a_newer_format_is_refused(data):
    with pytest.raises(aot.BundleError, match=r"newer terrazzo: its format has version 2, .* up to 1"):
        aot.load(data.replace(b"bundle 1", b"bundle 2", 1))


def rewritten(data, change):
    content = json.loads(gzip.decompress(data.split(b"\n", 2)[2]))
    change(content["kernels"])
    body = gzip.compress(json.dumps(content).encode())
    return b"terrazzo bundle 1\n%s\n%s" % (hashlib.sha256(body).hexdigest().encode(), body)


def test_what_a_later_release_adds_spoils_nothing_else(data):
    def extend(kernels):
        kernels[0]["novelty"] = True
        kernels.append(kernels[0] | {"name": "later", "abi": CPUExporter.abi + 1})
        kernels.append(kernels[0] | {"target": {"backend": "acme", "arch": "a1", "warp_size": 8}})

    bundle, out = aot.load(rewritten(data, extend)), np.zeros(1, np.int32)
    bundle["mark"][(1,)](out)
    assert out[0] == 7 and "a1" in str(bundle)
    with pytest.raises(aot.BundleError, match=r"newer terrazzo: its later has kernel ABI"):
        bundle["later"][(1,)](out)
    with pytest.raises(aot.BundleError, match="malformed"):
        aot.load(rewritten(data, lambda kernels: kernels[0].pop("target")))


def test_a_plugin_upgrades_an_older_abi(data, monkeypatch):
    older = rewritten(data, lambda kernels: kernels[0]["metadata"].pop("symbol"))

    def upgrade(self, binary, abi):
        return binary._replace(metadata=binary.metadata | {"symbol": "terrazzo_mark"})

    monkeypatch.setattr(CPUExporter, "abi", CPUExporter.abi + 1)
    monkeypatch.setattr(CPUExporter, "upgrade", upgrade)
    aot.load(older)["mark"][(1,)](out := np.zeros(1, np.int32))
    assert out[0] == 7
