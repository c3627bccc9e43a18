import pickle
from pathlib import Path

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import ASTSource, CompiledKernel, GPUTarget, ir, knobs
from terrazzo.errors import CompilationError, IRError, TargetError

SIGNATURE = {"x": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}


@pytest.fixture
def source(add):
    return ASTSource(add, SIGNATURE, {"BLOCK": 8})


def result_of(kernel):
    """What a compiled `add` makes of zeros."""
    out = np.zeros(3, np.float32)
    kernel[(1,)](np.zeros(3, np.float32), out, 3)
    return out.tolist()


def subtracting(text):
    """The IR of `add`, with the sum of floats turned into a difference."""
    function = ir.parse(text)
    (op,) = [op for op in function.body.walk() if op.kind is ir.ops.add and op.result.dtype.is_float]
    op.kind = ir.ops.sub
    op.operands = tuple(sorted(op.operands, key=lambda value: not value.defined_by(ir.ops.load)))
    return ir.to_text(function)


def test_every_stage_is_in_asm_whether_cached_or_not(source, compiled):
    cold, warm = terrazzo.compile(source), terrazzo.compile(source)
    assert compiled == ["add"] and list(warm.asm) == ["ttir", "llir", "obj"]
    assert warm.asm == cold.asm and warm.metadata == cold.metadata
    assert ir.parse(warm.asm["ttir"]).name == "add" and "asm" in warm.asm and "ret" in warm.asm["asm"]
    assert result_of(warm) == result_of(CompiledKernel(source, warm.metadata_group, warm.hash)) == [1] * 3


def test_the_listener_has_a_time_for_each_stage(source):
    reports = []
    knobs.compilation.listener = lambda **report: reports.append(report)
    kernel = terrazzo.compile(source)
    terrazzo.compile(source)
    cold, warm = reports
    assert (cold["cache_hit"], warm["cache_hit"], warm["metadata"]["hash"]) == (False, True, kernel.hash)
    assert {name for name, _ in cold["times"].lowering_stages} >= {"ttir", "llir", "obj"}
    assert cold["times"].total > cold["times"].total_lowering > warm["times"].total_lowering == 0


def test_always_compile_and_store_binary_only(source, compiled):
    knobs.compilation.store_binary_only = True
    assert list(terrazzo.compile(source).asm) == ["obj"] and result_of(terrazzo.compile(source)) == [1] * 3
    knobs.compilation.store_binary_only = False
    assert "llir" in terrazzo.compile(source).asm
    knobs.compilation.always_compile = True
    terrazzo.compile(source)
    assert len(compiled) == 3


def test_a_dumped_stage_can_be_edited_and_put_back(source, tmp_path):
    terrazzo.compile(source)
    with knobs.compilation.scope():
        knobs.compilation.dump_ir, knobs.cache.dump_dir = True, tmp_path / "dump"
        terrazzo.compile(source)
    dumps = {path.name: path for path in tmp_path.glob("dump/*/*")}
    assert dumps.keys() == {"add.ttir", "add.structure", "add.legalize", "add.llir", "add.obj"}
    dumps["add.ttir"].write_text(subtracting(dumps["add.ttir"].read_text()))
    with knobs.compilation.scope():
        knobs.compilation.override, knobs.cache.override_dir = True, tmp_path / "dump"
        assert result_of(terrazzo.compile(source)) == [1] * 3  # the later stages' files win
        dumps["add.obj"].unlink()
        dumps["add.llir"].unlink()
        assert result_of(terrazzo.compile(source)) == [-1] * 3
    assert result_of(terrazzo.compile(source)) == [1] * 3


def test_a_file_of_ir_is_a_source_or_an_override(source, tmp_path):
    path = tmp_path / "edited.ttir"
    path.write_text(subtracting(terrazzo.compile(source).asm["ttir"]))
    assert result_of(terrazzo.compile(path)) == [-1] * 3
    assert result_of(terrazzo.compile(source, options={"ir_override": path})) == [-1] * 3
    with pytest.raises(IRError, match="must take"):
        terrazzo.compile(ASTSource(source.fn, SIGNATURE | {"n": "i64"}), options={"ir_override": path})
    with pytest.raises(ValueError, match=r"ends in one of \.ttir"):
        terrazzo.compile(source, options={"ir_override": "edited.ptx"})
    path.write_text("nonsense")
    with pytest.raises(IRError, match=r"edited\.ttir"):
        terrazzo.compile(str(path))


def test_the_inspection_hook_can_change_a_stage(source):
    def inspect(backend, stages, options, language, capability):
        clean = stages["ttir"]
        stages["ttir"] = lambda function, metadata: ir.parse(
            subtracting(ir.to_text(clean(function, metadata)))
        )

    terrazzo.compile(source)
    knobs.runtime.add_stages_inspection_hook = inspect
    assert result_of(terrazzo.compile(source)) == [-1] * 3
    knobs.runtime.add_stages_inspection_hook = None
    assert result_of(terrazzo.compile(source)) == [1] * 3


def test_verifying_names_the_stage_that_broke_the_ir(source):
    def reverse(function, metadata):
        function.body.ops.reverse()
        return function

    knobs.runtime.add_stages_inspection_hook = lambda backend, stages, *_: stages.update(ttir=reverse)
    knobs.compilation.verify = True
    with pytest.raises(IRError, match="the stage 'ttir' of the kernel add made invalid IR"):
        terrazzo.compile(source)


@pytest.mark.parametrize("debugging", [False, True])
def test_a_traceback_has_the_compilers_frames_only_on_request(mode, debugging):
    @terrazzo.jit
    def kernel():
        tl.static_assert(False)

    knobs.compilation.front_end_debugging = debugging
    with pytest.raises(CompilationError) as caught:
        kernel[(1,)]()
    assert (len(caught.traceback) > 2) == debugging


def test_a_stage_that_raises_is_named(source):
    knobs.runtime.add_stages_inspection_hook = lambda backend, stages, *_: stages.update(
        llir=lambda *_: 1 / 0
    )
    with pytest.raises(CompilationError, match=r"'llir'.*ZeroDivisionError"):
        terrazzo.compile(source)


@pytest.mark.parametrize(
    ("signature", "constants", "message"),
    [
        ({"x": "*fp32", "out": "*fp32"}, {}, "'n' of add needs a type"),
        (SIGNATURE | {"n": "constexpr"}, {}, "'n' of add needs a value"),
        (SIGNATURE | {"x": "*float128"}, {}, "'x' of add has no type"),
        (SIGNATURE, {"SIZE": 4}, "no parameter named 'SIZE'"),
        (SIGNATURE, {(4,): 4}, r"no parameter at \(4,\)"),
    ],
)
def test_a_bad_signature(add, signature, constants, message):
    with pytest.raises(ValueError, match=message):
        terrazzo.compile(ASTSource(add, signature, constants))


def test_targets(source, add, monkeypatch):
    foreign = terrazzo.compile(source, GPUTarget("cpu", "x86-64-v2", 1))
    assert foreign.metadata.target.arch == "x86-64-v2"
    assert terrazzo.compile(source, options={"arch": "x86-64-v2"}).hash == foreign.hash
    native = terrazzo.compile(source, GPUTarget("cpu", "", 32))
    assert native.metadata.target == terrazzo.driver.active.get_current_target()
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "x86-64-v2")
    assert add.warmup(np.float32, np.float32, 2, grid=(1,)).metadata.target == foreign.metadata.target
    assert terrazzo.driver.active.get_current_target() == foreign.metadata.target
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "z80")
    with pytest.raises(TargetError, match=r"unknown architecture 'z80'.*x86-64-v3"):
        add.warmup(np.float32, np.float32, 2, grid=(1,))


def test_a_compiled_kernel_takes_its_arguments_with_or_without_constants(mode):
    @terrazzo.jit
    def kernel(out, SIZE: tl.constexpr, stride, bias, pair):
        tl.store(out + tl.arange(0, SIZE) * stride, pair[0] + pair[1] * pair[2])

    out = np.zeros(2, np.float32)
    compiled = kernel[(1,)](out, 2, 1, None, (0.5, 1, 7))
    for arguments in [(2, 1, None, (1.5, 1, 3)), (1, None, (2.5, 1, 5)), ((3.5, 1, 9),)]:
        compiled[(1, 1, 1)](out, *arguments)
        assert out.tolist() == [arguments[-1][0] + arguments[-1][2]] * 2
    with pytest.raises(TypeError, match="takes 2 or 4 or 5 arguments, not 1"):
        compiled[(1,)](out)


def test_a_compiled_kernel_refuses_what_it_was_not_compiled_for(add):
    memory = np.zeros(64, np.float32)
    x = memory[-memory.ctypes.data % 16 // 4 :]
    kernel = add[(1,)](x, x, 16)
    for arguments, message in [
        ((x, x, 17), "'n' of add.*multiple of 16"),
        ((x, x[1:], 16), "'out' of add.*aligned"),
        ((x.view(np.float16), x, 16), r"'x' of add.*\*fp32, not \*fp16"),
        ((x, x, 2.5), "'n' of add"),
        ((x, x, None), "'n' of add"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            kernel[(1,)](*arguments)
    with pytest.raises(ValueError, match=r"'n' of add.*the value 1"):
        add[(1,)](x, x, 1)[(1,)](x, x, 2)
    assert x[:17].tolist() == [2] + [1] * 15 + [0]


@pytest.mark.parametrize("divisor", [8, 32])
def test_any_stated_divisor_is_checked(add, divisor):
    kernel = terrazzo.compile(ASTSource(add, SIGNATURE, attrs={"n": [["tt.divisibility", divisor]]}))
    kernel[(2,)](x := np.zeros(64, np.float32), x, divisor)
    with pytest.raises(ValueError, match=f"'n' of add.*multiple of {divisor}"):
        kernel[(2,)](x, x, divisor // 2)
    assert x.sum() == divisor


def test_malformed_attrs_and_libraries_are_named(add, source):
    for attrs in ({"n": 16}, {"n": ["tt.divisibility", 16]}, [16]):
        with pytest.raises(TypeError, match="attrs of add must be"):
            terrazzo.compile(ASTSource(add, SIGNATURE, attrs=attrs))
    with pytest.raises(ValueError, match="extern_libs must map names to paths"):
        terrazzo.compile(source, options={"extern_libs": "library.bc"})


def test_a_compiled_kernel_runs_in_a_process_that_lacks_its_source(source, python, tmp_path):
    kernel = terrazzo.compile(source)
    assert result_of(kernel) == [1] * 3
    Path(tmp_path / "kernel").write_bytes(pickle.dumps(kernel))
    code = f"""
    import pickle
    x = np.zeros(3, np.float32)
    pickle.load(open({str(tmp_path / "kernel")!r}, "rb"))[(1,)](x, x, 2)
    print(x.tolist())
    """
    assert python(code) == "[1.0, 1.0, 0.0]"


def test_the_way_pytorch_moves_and_launches_a_kernel(add):
    options = {"num_warps": 1, "debug": True, "sanitize_overflow": False, "num_consumer_groups": 0}
    source = ASTSource(add, SIGNATURE, {"BLOCK": 8}, {(0,): [["tt.divisibility", 16]]})
    kernel = terrazzo.compile(source, GPUTarget("cpu", "", 32), options)
    kernel._init_handles()
    result_of(kernel)
    add.fn = add.__globals__ = add.used_global_vals = add._hash_lock = None
    add.repr = str
    state = vars(kernel) | {
        "module": None,
        "function": None,
        "run": None,
        "metadata": kernel.metadata._asdict(),
    }
    assert b"Driver" not in pickle.dumps(state)
    moved = CompiledKernel.__new__(CompiledKernel)
    vars(moved).update(pickle.loads(pickle.dumps(state)), metadata=kernel.metadata)

    moved._init_handles()
    assert moved.src.fn.arg_names == list(SIGNATURE) and moved.src.fn.constexprs == [3]
    assert moved.src.fn.src.startswith("def add") and moved.metadata.num_warps == 1
    x, names = np.zeros(12, np.float32), []
    knobs.runtime.launch_enter_hook.add(lambda metadata: names.append(metadata.get()["name"]))
    hooks = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    moved.run(2, 1, 1, 0, moved.function, moved.packed_metadata, None, *hooks, x, x, 11, 8)
    assert x.tolist() == [1] * 11 + [0] and names == ["add"]


def test_a_kernel_from_ir_takes_parameters_whose_names_are_not_pythons(tmp_path):
    @terrazzo.jit
    def put(pair):
        tl.store(pair[0], pair[1])

    out = np.zeros(1, np.int32)
    (file := tmp_path / "put.ttir").write_text(put.warmup((out, 5), grid=(1,)).asm["ttir"])
    kernel = terrazzo.compile(file)
    kernel[(1,)](out, 7)
    assert out[0] == 7
    with pytest.raises(ValueError, match=r"'pair\.1'"):
        kernel[(1,)](out, out)
