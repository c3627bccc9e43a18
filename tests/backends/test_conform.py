"""`terrazzo conform`, on the plugin that `terrazzo new-backend` writes and on damaged copies of it."""

import json
import re

import pytest


def test_it_can_stop_at_a_wrong_number_and_show_its_inputs(acme, conform):
    acme("codegen.py", '"{0} < {1}"', '"{0} <= {1}"')
    printed = conform("acme", "the_grid", "arithmetic.comparisons", "shapes", flags="-x", status=1)
    assert "FAILED arithmetic.comparisons\n  `x < y` is wrong in 1 of 4 elements of bool" in printed
    assert "at [1]: got True, expected False, x = 2.0, y = 2.0" in printed
    assert "run it alone: terrazzo conform --arch acme -k arithmetic.comparisons" in printed
    assert re.search(
        r"launch +1 +0 +0\narithmetic +0 +1 +0\nacme, on the device: 1 passed, 1 failed", printed
    )


#: For each primitive: a plausible mistake, and a case that must notice it.
MISTAKES = {
    "const": ("constant({value!r} // 1, '{type}')", "shapes.new_tiles"),
    "add": (
        "{0} | {1} if {0}.dtype == np.int16 else {0} + {1}",
        "arithmetic.integers_at_their_limits[int16]",
    ),
    "sub": ("{1} - {0}", "arithmetic.floats_round_to_their_own_type[float32]"),
    "mul": ("({0} * np.float64(1) * {1}).astype({0}.dtype)", "arithmetic.integers_at_their_limits[int64]"),
    "div": ("{0} // {1}", "arithmetic.integers_at_their_limits[int8]"),
    "rem": ("{0} % {1}", "arithmetic.integers_at_their_limits[int8]"),
    "and": ("{0} * {1}", "arithmetic.bit_operations"),
    "or": ("{0} + {1}", "arithmetic.bit_operations"),
    "xor": ("{0} | {1}", "arithmetic.bit_operations"),
    "shl": ("{0} << ({1} & 31)", "arithmetic.integers_at_their_limits[uint64]"),
    "shr": ("divide({0}, np.ones_like({1}) << {1})", "arithmetic.bit_operations"),
    "eq": ("~(({0} < {1}) | ({1} < {0}))", "arithmetic.comparisons"),
    "lt": ("~({0} >= {1})", "arithmetic.comparisons"),
    "select": ("{0} * {1} + ~{0} * {2}", "arithmetic.minimum_maximum_and_clamp"),
    "cast": (
        "{0}.astype(np.float64).astype(numpy_type('{type}'))",
        "conversions.casts_between_all_types[i64]",
    ),
    "bitcast": ("{0}.astype(numpy_type('{type}'))", "conversions.bitcasts_keep_every_bit[float32]"),
    "iota": ("np.arange({size}, dtype=np.int32) % 256", "kernels.root_mean_square_norm[float32]"),
    "broadcast": ("np.resize({0}, {shape})", "conversions.where_broadcasts_and_promotes"),
    "reshape": ("np.reshape({0}, {shape}, order='F')", "shapes.rearrangements[2]"),
    "gather": ("gather({0}, {1} & 1, {axis})", "shapes.gather[1]"),
    "addptr": (
        "{0} + (abs({1}.astype(np.int64)) * {type.pointee.bytes}).astype(np.uint64)",
        "memory.offsets_widen_by_their_own_signedness",
    ),
    "load": ("load({0}, np.zeros_like({1}), {2})", "memory.masked_lanes_read_other_or_zero"),
    "store": ("store({0}, {1}, {2} | True)", "memory.store_converts_and_broadcasts"),
    "atomic_cas": (
        "load({0}, {1}, {3}); store({0}, {2}, {3})",
        "atomics.lanes_and_programs_that_collide_all_count[int32]",
    ),
    "program_id": ("np.int32(program_id[0])", "launch.the_grid"),
    "num_programs": ("np.int32(grid[0])", "launch.the_grid"),
}

TRY_MISTAKES = """
    import json, sys
    from terrazzo import ir, knobs
    from terrazzo.runtime.jit import live_functions
    from terrazzo.testing.conformance.worker import run_case
    from terrazzo_acme.codegen import EXPRESSIONS

    knobs.compilation.always_compile = True
    for name, (mistake, case) in json.loads(sys.argv[1]).items():
        right = EXPRESSIONS[ir.TABLE[name]]
        for EXPRESSIONS[ir.TABLE[name]] in (mistake, right):
            for function in live_functions.values():
                function.device_caches.clear()
            reply = run_case("acme", "device", case)
            print(name, reply["outcome"], "Traceback" in reply.get("detail", ""))
"""


def test_a_mistake_in_any_primitive_shows_as_a_wrong_number(acme, python, write):
    lines = python(write("try.py", TRY_MISTAKES), json.dumps(MISTAKES)).stdout.splitlines()
    assert lines == [f"{name} {outcome} False" for name in MISTAKES for outcome in ("failed", "passed")]


def on_launch(acme, name, statement):
    """Makes the driver run the statement when it launches a kernel of that name."""
    line = "\n            values = "
    acme(
        "driver.py",
        line,
        f"\n            if metadata['name'] == {name!r}:\n                {statement}{line}",
    )


def test_it_survives_a_back_end_that_crashes(acme, conform):
    on_launch(
        acme, "int", "import ctypes; print('last words', flush=True); ctypes.c_int.from_address(8).value"
    )
    crash, *rest = json.loads(conform("acme", "names_stay_text", flags="--json", status=1))[0]["cases"]
    assert [case["outcome"] for case in (crash, *rest)] == ["crashed", "passed", "passed", "passed"]
    assert crash["output"].startswith("last words") and "driver.py" in crash["output"]


def test_it_ends_a_back_end_that_hangs(acme, conform):
    on_launch(acme, "int", "while True: pass")
    printed = conform("acme", "names_stay_text[0]", flags="--timeout 1", status=1)
    assert "TIMED OUT launch.names_stay_text[0]\n  it was stopped after 1 s" in printed


def test_declared_capabilities_are_honoured(acme, conform):
    lacks = 'missing_dtypes={types.f64}, max_tile_elements=2048, missing_ops=frozenset(["atomic_cas"])'
    acme("backend.py", "Capabilities()", f"Capabilities({lacks})")
    acme("backend.py", "from terrazzo.plugin", "from terrazzo.ir import types\nfrom terrazzo.plugin")
    printed = conform("acme", "all_types[f64", "all_types[i8", "long_sums", "atomics.atomic_cas")
    assert "1 passed, 0 failed, 3 unsupported" in printed
    assert all(reason in printed for reason in ("fp64 is not", "maximum of 2048", "`atomic_cas` is not"))


def test_what_is_refused_without_being_declared_fails(acme, conform):
    acme("codegen.py", "    emitter = ", "    raise ValueError('type fp32 is not supported')\n    emitter = ")
    printed = conform("acme", "the_grid", status=1)
    assert "codegen.py" in printed and "0 passed, 1 failed, 0 unsupported" in printed


def test_a_device_with_its_own_memory_is_given_copies(acme, conform):
    copy = """
    @__import__("contextlib").contextmanager
    def device_copy(self, data, device):
        memory = np.array(data)
        yield memory.ctypes.data
        data[:] = memory

    def load("""
    acme("__init__.py", '("cpu",)', '("acme",)')
    acme("driver.py", "\n    def load(", copy)
    cases = "does_not_follow", "unaligned_and_strided", "tuple_arguments", "made_on_the_host"
    assert "8 passed, 0 failed" in conform("acme", *cases)


def test_with_no_device_a_target_can_only_be_compiled(acme, conform):
    acme("driver.py", "return True", "return False")
    assert "no device or simulator for it\n--compile-only" in conform("acme", "the_grid", status=3)
    assert "acme, compiled only: 1 passed" in conform("acme", "the_grid", flags="--compile-only")


def test_a_gpu_with_no_device_is_simulated(conform, monkeypatch):
    if pytest.importorskip("terrazzo_amd.driver").HIPDriver.is_active():
        pytest.skip("there is a GPU")
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")  # it must not take the target's place
    assert "gfx942, simulated: 1 passed" in conform("gfx942", "the_grid")


def test_a_plugin_for_another_api_is_refused_by_name(acme, conform, python):
    acme("__init__.py", "TERRAZZO_API_VERSION = 1", "TERRAZZO_API_VERSION = 2")
    assert re.search("'acme' did not load .*needs version 2 of the", conform("acme", "the_grid", status=2))
    acme("__init__.py", "TERRAZZO_API_VERSION = 2", "TERRAZZO_API_VERSION = '1'")
    load = "from terrazzo.plugin.registry import registry; registry()"
    assert re.search("'acme' did not load .*must be an integer", python("-c", load).stderr)


def test_cases_can_be_listed_and_a_selection_must_match(conform):
    assert conform("any", "shapes.gather", flags="--list").split() == [
        f"shapes.gather[{k}]" for k in (0, 1, -1)
    ]
    assert "no case has 'gahter'" in conform("any", "gather", "gahter", status=2)
